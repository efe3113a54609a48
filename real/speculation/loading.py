"""From `--speculative-config` to a proposer."""

from testbed.config.settings import Settings
from testbed.config.speculation import Speculation, speculation_error
from testbed.errors import InputError
from testbed.real.models.attention.base import Feature, require_feature
from testbed.real.models.decoder import Model
from testbed.real.models.loader import load_model
from testbed.real.speculation.draft_model import DraftModel
from testbed.real.speculation.eagle import Eagle
from testbed.real.speculation.head_checkpoint import HeadCheckpoint
from testbed.real.speculation.medusa import Medusa
from testbed.real.speculation.ngram import Ngram
from testbed.real.speculation.proposer import Proposer


def load_proposer(speculation: Speculation, settings: Settings, target: Model) -> Proposer:
    """Returns the proposer for what `Speculation.real` gave. Raises `InputError`."""
    num_drafts = speculation.num_speculative_tokens
    if speculation.prompt_lookup_min and speculation.prompt_lookup_max:
        return Ngram(num_drafts, speculation.prompt_lookup_min, speculation.prompt_lookup_max)
    name = speculation.model or ""
    head_seed = settings.seed if settings.load_format == "dummy" else None
    try:
        if speculation.method == "medusa":
            return Medusa(target, HeadCheckpoint(name, target, head_seed), num_drafts)
        if speculation.method == "eagle":
            return Eagle(target, HeadCheckpoint(name, target, head_seed))
        dtype = str(target.dtype).removeprefix("torch.")
        own_settings = settings.replace(model=name, dtype=dtype, quantization=None, quantize_activations=None)
        draft, _ = load_model(own_settings, target.device)
        require_feature(draft.config.attention, Feature.DRAFTING)
    except InputError as error:
        cause = str(error).removeprefix(f"--model {name}: ")
        hint = "" if speculation.method else " For Medusa's or EAGLE's heads, give the method."
        raise speculation_error(f"{name}: {cause}{hint}") from None
    if draft.config.vocab_size != target.config.vocab_size:
        raise speculation_error(
            f"{name} has a vocabulary of {draft.config.vocab_size} tokens, and --model of {target.config.vocab_size}. "
            "They must be the same."
        )
    return DraftModel(draft)
