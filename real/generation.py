"""The engine's side of a request: its tokens, and what makes it stop."""

from collections.abc import Collection
from dataclasses import dataclass

import torch

from testbed.policy.request import Request
from testbed.serving.detokenizer import Detokenizer
from testbed.serving.params import SamplingParams

# As benchmarks do it: the workload alone sets each answer's length.
FIXED_LENGTH = SamplingParams(temperature=0, ignore_eos=True)


@dataclass(eq=False)
class Generation:
    request: Request
    # The prompt and then the output. The request's `TokenKeys` read this same list.
    token_ids: list[int]
    params: SamplingParams
    # Without one there is no text, and so no stop strings.
    detokenizer: Detokenizer | None = None
    generator: torch.Generator | None = None
    # The stop token or string that ended it.
    stop_reason: int | str | None = None

    def append(self, token_id: int, eos_token_ids: Collection[int]) -> bool:
        """Takes a sampled token. Returns whether it ends the request."""
        self.token_ids.append(token_id)
        is_eos = token_id in eos_token_ids and not self.params.ignore_eos
        if is_eos or token_id in self.params.stop_token_ids:
            self.stop_reason = None if is_eos else token_id
            if self.detokenizer and self.params.include_stop_str_in_output:
                self.detokenizer.push(token_id)
            return True
        if self.detokenizer:
            self.stop_reason = self.detokenizer.push(token_id)
        return self.stop_reason is not None
