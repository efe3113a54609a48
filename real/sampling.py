"""Pick each request's next token from its logits, with different settings in one batch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from testbed.serving.params import SamplingParams

_FLOAT32 = torch.finfo(torch.float32)


class Sampler:
    """Requests with no seed of their own share one stream of random numbers, which `seed` fixes."""

    def __init__(self, device: torch.device, seed: int) -> None:
        self._device = device
        self._shared_generator = torch.Generator(device).manual_seed(seed)

    def generator_for(self, params: SamplingParams) -> torch.Generator | None:
        """A seeded request's own generator. Keep it for the request's life: each sample advances it."""
        return None if params.seed is None else torch.Generator(self._device).manual_seed(params.seed)

    def sample(
        self, logits: Tensor, params: Sequence[SamplingParams], generators: Sequence[torch.Generator | None]
    ) -> Tensor:
        """One int64 token for each row of `logits`, float32 `[n, vocab_size]`, which is left unchanged."""
        token_ids = logits.argmax(dim=-1)
        if rows := [row for row, own in enumerate(params) if not own.is_greedy]:
            probabilities = _distribution(logits[rows], [params[row] for row in rows])
            token_ids[rows] = self._draw(probabilities, [generators[row] for row in rows])
        return token_ids

    def _draw(self, probabilities: Tensor, generators: Sequence[torch.Generator | None]) -> Tensor:
        """Let each token wait an exponential time at a rate of its probability, and take the first to come.

        Unlike a search of the cumulative sum, this seldom changes its answer when the logits differ in
        their last bits, as they do from one batch size to another.
        """
        uniform = torch.empty_like(probabilities)
        if any(generator is None for generator in generators):
            uniform.uniform_(generator=self._shared_generator)
        for row, generator in enumerate(generators):
            if generator is not None:
                uniform[row].uniform_(generator=generator)
        unit_waits = uniform.clamp_(min=_FLOAT32.tiny).log_().neg_()
        return probabilities.div_(unit_waits).argmax(dim=-1)


def _distribution(logits: Tensor, params: Sequence[SamplingParams]) -> Tensor:
    """Each row's probabilities, up to a factor. Tokens that tie with the last one kept are kept too."""
    temperatures = logits.new_tensor([min(own.temperature, _FLOAT32.max) for own in params])
    scores = (logits - logits.amax(dim=-1, keepdim=True)).div_(temperatures[:, None])

    if rows := [row for row, own in enumerate(params) if 0 < own.top_k < logits.shape[1]]:
        last_ranks = [params[row].top_k - 1 for row in rows]
        limited = scores[rows]
        cutoffs = limited.topk(max(last_ranks) + 1).values[range(len(rows)), last_ranks]
        scores[rows] = limited.masked_fill_(limited < cutoffs[:, None], -torch.inf)

    probabilities = scores.softmax(dim=-1)
    if rows := [row for row, own in enumerate(params) if own.top_p < 1]:
        top_p = logits.new_tensor([params[row].top_p for row in rows])
        limited = probabilities[rows]
        ranked = limited.sort(descending=True).values
        last_kept = (ranked.cumsum(dim=-1)[:, :-1] < top_p[:, None]).sum(dim=-1, keepdim=True)
        probabilities[rows] = limited.masked_fill_(limited < ranked.gather(1, last_kept), 0.0)
    return probabilities
