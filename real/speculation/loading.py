"""From `--speculative-config` to a proposer."""

from testbed.config.settings import Settings
from testbed.config.speculation import Speculation, speculation_error
from testbed.errors import InputError
from testbed.real.models.decoder import Model
from testbed.real.models.loader import load_model
from testbed.real.speculation.draft_model import DraftModel
from testbed.real.speculation.eagle import Eagle
from testbed.real.speculation.heads import Heads
from testbed.real.speculation.medusa import Medusa
from testbed.real.speculation.ngram import Ngram
from testbed.real.speculation.proposer import Proposer


def load_proposer(given: Speculation, settings: Settings, model: Model) -> Proposer:
    """Takes what `Speculation.real` gave. Raises `InputError`."""
    count, name = given.num_speculative_tokens, given.model or ""
    if given.prompt_lookup_min and given.prompt_lookup_max:
        return Ngram(count, given.prompt_lookup_min, given.prompt_lookup_max)
    try:
        if given.method in ("medusa", "eagle"):
            stored = Heads(name, model, settings.seed if settings.load_format == "dummy" else None)
            return Medusa(model, stored, count) if given.method == "medusa" else Eagle(model, stored)
        own = settings.replace(model=name, dtype=str(model.dtype).removeprefix("torch."), quantization=None)
        draft, _ = load_model(own, model.device)
    except InputError as error:
        hint = "" if given.method else " For Medusa's or EAGLE's heads, give the method."
        raise speculation_error(f"{name}: {str(error).removeprefix(f'--model {name}: ')}{hint}") from None
    if (theirs := draft.config.vocab_size) != (ours := model.config.vocab_size):
        raise speculation_error(
            f"{name} has a vocabulary of {theirs} tokens, and --model of {ours}. They must be the same."
        )
    return DraftModel(draft)
