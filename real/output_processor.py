"""The engine's side of a request: its tokens, and what makes it stop."""

from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import compress

import numpy as np
import torch

from testbed.policy.request import Request
from testbed.real.structured.constraints import Constraint
from testbed.serving.detokenizer import Detokenizer
from testbed.serving.outputs import Logprob
from testbed.serving.params import SamplingParams

# As benchmarks do it: the workload alone sets each answer's length.
FIXED_LENGTH = SamplingParams(temperature=0, ignore_eos=True)
# When a new token needs a closer look.
_NEVER, _IF_EOS, _ALWAYS = range(3)


@dataclass(eq=False, slots=True)
class RequestState:
    request: Request
    # The prompt and then the output. The request's `TokenKeys` read this same list.
    token_ids: list[int]
    params: SamplingParams
    # Without one there is no text, and so no stop strings.
    detokenizer: Detokenizer | None = None
    # Which of the `n` answers to its prompt it is.
    index: int = 0
    constraint: Constraint | None = None
    # Whether it is there for `embedding`: the final state of its prompt's last token, in float32.
    pools: bool = False
    embedding: np.ndarray | None = None
    # Guesses at the tokens after its last.
    drafts: Sequence[int] = ()
    generator: torch.Generator | None = None
    # The stop token or string that ended it.
    stop_reason: int | str | None = None
    logprobs: list[dict[int, Logprob]] = field(default_factory=list)
    # How many tokens of the output the detokenizer has had, or is to do without.
    _spelled: int = 0

    @property
    def watch(self) -> int:
        params = self.params
        return _ALWAYS if params.stop or params.stop_token_ids else _NEVER if params.ignore_eos else _IF_EOS

    def stops(self, eos_token_ids: Collection[int]) -> bool:
        """Whether its last token ends it."""
        token_id, params = self.token_ids[-1], self.params
        is_eos = token_id in eos_token_ids and not params.ignore_eos
        if is_eos or token_id in params.stop_token_ids:
            self.spell(leave_last=not params.include_stop_str_in_output)
            self.stop_reason = None if is_eos else token_id
            return True
        if params.stop:
            self.stop_reason = self.spell()
        return self.stop_reason is not None

    def spell(self, leave_last: bool = False) -> str | None:
        """Brings the text up to date, which need not happen at every step. Returns a stop string that it came upon."""
        new, stop = self.token_ids[self.request.prompt_tokens + self._spelled :], None
        if self.detokenizer:
            for count, token_id in enumerate(new[: len(new) - leave_last], self._spelled + 1):
                stop = self.detokenizer.push(token_id, may_stop=count > self.params.min_tokens) or stop
        self._spelled += len(new)
        return stop


class OutputProcessor:
    """Hands a step's samples to their requests. Only a token that may end one takes a turn of a loop."""

    def __init__(self, vocab_size: int, eos_token_ids: Collection[int]) -> None:
        self._eos_token_ids = frozenset(eos_token_ids)
        self._is_eos = np.isin(np.arange(vocab_size), list(eos_token_ids))
        # The last step's requests, which are often the next one's too, and their lists of tokens.
        self._generations: list[RequestState] = []
        self._outputs: list[list[int]] = []
        self._only_eos_stops = True

    def enter(
        self,
        generations: list[RequestState],
        settings: np.ndarray,
        sampled: Sequence[np.ndarray],
        ended: set[RequestState],
    ) -> list[Request]:
        """Returns the requests that stop. `settings` and `sampled` are the sampler's.

        Those that have `ended` since this step was planned get nothing.
        """
        if not sampled:
            return []
        tokens, *logprobs = sampled
        if generations is not self._generations:
            self._generations, self._outputs = generations, [own.token_ids for own in generations]
            self._only_eos_stops = not (settings["watch"] == _ALWAYS).any()
        ids = tokens.tolist()
        if logprobs:
            asking = compress(generations, (settings["logprobs"] >= 0).tolist())
            for generation, *own in zip(asking, *(own.tolist() for own in logprobs), strict=True):
                if generation not in ended:
                    generation.logprobs.append(_logprobs(generation.params.logprobs or 0, *own))
        # It is quicker to give all their tokens and take a few back than to leave those out.
        deque(map(list.append, self._outputs, ids), maxlen=0)
        for generation in ended.intersection(generations) if ended else ():
            generation.token_ids.pop()
        if self._only_eos_stops and self._eos_token_ids.isdisjoint(ids):
            return []
        watched = settings["watch"] + self._is_eos[tokens] >= _ALWAYS
        closer = map(generations.__getitem__, watched.nonzero()[0].tolist())
        return [own.request for own in closer if own not in ended and own.stops(self._eos_token_ids)]


def _logprobs(wanted: int, ids: list[int], values: list[float], rank: int) -> dict[int, Logprob]:
    """The sampled token comes first."""
    ranks = (rank, *range(1, wanted + 1))
    return {token: Logprob(value, place) for token, value, place in zip(ids, values, ranks, strict=False)}
