"""The engine's side of a request: its tokens, and what makes it stop."""

from collections import deque
from collections.abc import Collection, Iterable, Sequence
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
# When a new token needs a check for whether it stops its request. `_IF_EOS + is_eos` reaches `_ALWAYS`.
_NEVER, _IF_EOS, _ALWAYS = range(3)


@dataclass(eq=False, slots=True)
class RequestState:
    """What the engine keeps for one answer, beside the scheduler's `Request`."""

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
    # The same, from a proposer that makes them on the device at the end of a step.
    device_drafts: torch.Tensor | None = None
    generator: torch.Generator | None = None
    # The stop token or string that ended it.
    stop_reason: int | str | None = None
    logprobs: list[dict[int, Logprob]] = field(default_factory=list)
    # How many tokens of the output the detokenizer has had, or is to do without.
    _num_detokenized: int = 0

    @property
    def stop_check(self) -> int:
        """Which of its new tokens must go through `check_stop`."""
        if self.params.stop or self.params.stop_token_ids:
            return _ALWAYS
        if self.params.ignore_eos:
            return _NEVER
        return _IF_EOS

    def check_stop(self, eos_token_ids: Collection[int]) -> bool:
        """Returns whether its last token ends it, and sets `stop_reason`."""
        token_id = self.token_ids[-1]
        params = self.params
        is_eos = token_id in eos_token_ids and not params.ignore_eos
        if is_eos or token_id in params.stop_token_ids:
            self.detokenize(skip_last=not params.include_stop_str_in_output)
            self.stop_reason = None if is_eos else token_id
            return True
        if params.stop:
            self.stop_reason = self.detokenize()
        return self.stop_reason is not None

    def detokenize(self, skip_last: bool = False) -> str | None:
        """Brings the text up to date, which need not happen at every step. Returns a stop string that it came upon."""
        num_before = self._num_detokenized
        new_token_ids = self.token_ids[self.request.prompt_tokens + num_before :]
        self._num_detokenized += len(new_token_ids)
        if not self.detokenizer:
            return None
        if skip_last:
            new_token_ids = new_token_ids[:-1]
        stop = None
        for count, token_id in enumerate(new_token_ids, num_before + 1):
            stop = self.detokenizer.push(token_id, may_stop=count > self.params.min_tokens) or stop
        return stop


class OutputProcessor:
    """Hands a step's samples to their requests. Python loops only over the tokens that may end one."""

    def __init__(self, vocab_size: int, eos_token_ids: Collection[int]) -> None:
        self._eos_token_ids = frozenset(eos_token_ids)
        self._is_eos = np.isin(np.arange(vocab_size), list(eos_token_ids))
        # The last step's requests, which are often the next one's too, and their lists of tokens.
        self._states: list[RequestState] = []
        self._token_lists: list[list[int]] = []
        self._only_eos_stops = True

    def process_outputs(
        self,
        states: list[RequestState],
        settings: np.ndarray,
        sampled: Sequence[np.ndarray],
        ended: set[RequestState],
    ) -> list[Request]:
        """Appends each sample to its request, and returns those that stop. `settings` and `sampled` are the sampler's.

        Requests that have `ended` since this step was planned get nothing.
        """
        if not sampled:
            return []
        tokens, *logprob_arrays = sampled
        if states is not self._states:
            self._states = states
            self._token_lists = [state.token_ids for state in states]
            self._only_eos_stops = not (settings["stop_check"] == _ALWAYS).any()
        token_ids = tokens.tolist()
        if logprob_arrays:
            _append_logprobs(compress(states, (settings["logprobs"] >= 0).tolist()), logprob_arrays, ended)
        # This appends without a Python loop. It is quicker to take a few tokens back than to leave those out.
        deque(map(list.append, self._token_lists, token_ids), maxlen=0)
        if ended:
            for state in ended.intersection(states):
                state.token_ids.pop()
        if self._only_eos_stops and self._eos_token_ids.isdisjoint(token_ids):
            return []
        may_stop = settings["stop_check"] + self._is_eos[tokens] >= _ALWAYS
        stopped = []
        for row in may_stop.nonzero()[0].tolist():
            state = states[row]
            if state not in ended and state.check_stop(self._eos_token_ids):
                stopped.append(state.request)
        return stopped


def _append_logprobs(states: Iterable[RequestState], arrays: Sequence[np.ndarray], ended: set[RequestState]) -> None:
    """Gives each request its row of the sampler's token ids, logprobs and ranks. The sampled token comes first."""
    rows = zip(states, *(array.tolist() for array in arrays), strict=True)
    for state, token_ids, values, sampled_rank in rows:
        if state in ended:
            continue
        num_top = state.params.logprobs or 0
        ranks = (sampled_rank, *range(1, num_top + 1))
        candidates = zip(token_ids, values, ranks, strict=False)
        state.logprobs.append({token_id: Logprob(value, rank) for token_id, value, rank in candidates})
