"""Picks each request's next token from its logits, with different settings in one batch, and in vLLM's order."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from testbed.real.output_processor import RequestState
from testbed.real.structured.constraints import Constraint, mask_logits
from testbed.real.worker.transfers import Values, upload

_FLOAT32 = torch.finfo(torch.float32)
_SETTINGS = np.dtype(
    [
        *((name, np.float32) for name in ("temperature", "top_p", "min_p")),
        *((name, np.float32) for name in ("presence_penalty", "frequency_penalty", "repetition_penalty")),
        # `logprobs` is -1 for none. Up to a length of `floor`, nothing may end the request.
        *((name, np.int64) for name in ("top_k", "logprobs", "floor", "watch")),
        *((name, np.bool_) for name in ("plain", "random", "seeded", "biased", "penalised", "special")),
    ]
)


class SamplingMetadata(NamedTuple):
    """The rows that sample in one step, as they were when it was planned."""

    rows: np.ndarray
    settings: np.ndarray
    # Rows to add to, tokens, and amounts.
    biases: list[tuple[int, np.ndarray, np.ndarray]]
    generators: dict[int, torch.Generator]
    # Rows that were newly given to requests with penalties, each with the prompt and the output so far.
    histories: list[tuple[int, np.ndarray, np.ndarray]]
    constrained: Sequence[tuple[int, Constraint]] = ()
    pooling: Sequence[tuple[int, RequestState]] = ()


class Sampler:
    """A request's settings lie in its row. Those with no seed of their own share one stream of random numbers."""

    def __init__(self, device: torch.device, num_rows: int, vocab_size: int, eos_token_ids: Collection[int]) -> None:
        self._device, self._vocab_size = device, vocab_size
        self._eos_token_ids = {token for token in eos_token_ids if token < vocab_size}
        self._settings = np.zeros(num_rows, _SETTINGS)
        # Of each row: its bias as tokens and amounts, the tokens that end it, and its generator.
        self._extras: dict[int, tuple[np.ndarray, np.ndarray, np.ndarray, torch.Generator | None]] = {}
        # Those with a constraint, and those that pool.
        self._special: dict[int, RequestState] = {}
        # Twice how often each token is in a row's output, and one more if it is in its prompt.
        self._seen = torch.empty(num_rows, vocab_size, dtype=torch.int32, device=device)
        self.reset(0)

    def reset(self, seed: int) -> None:
        self._shared = self._generator(seed)
        self._histories: list[tuple[int, np.ndarray, np.ndarray]] = []
        # The last draws that needed only the likeliest tokens. They serve the same `rows` until anybody is seated.
        self._plain: SamplingMetadata | None = None

    def add_request(self, row: int, generation: RequestState) -> None:
        """The request must have no token pending."""
        params, prompt = generation.params, generation.request.prompt_tokens
        if params.seed is not None and generation.generator is None:
            generation.generator = self._generator(params.seed + generation.index)
        penalties = params.presence_penalty, params.frequency_penalty, params.repetition_penalty
        random, biased, penalised = not params.is_greedy, bool(params.logit_bias), penalties != (0, 0, 1)
        self._plain = None
        self._special.pop(row, None)
        if special := generation.constraint is not None or generation.pools:
            self._special[row] = generation
        self._settings[row] = (
            *(min(params.temperature, _FLOAT32.max), params.top_p, params.min_p, *penalties),
            params.top_k if params.top_k < self._vocab_size else 0,
            -1 if params.logprobs is None else min(params.logprobs, self._vocab_size),
            prompt + params.min_tokens,
            generation.watch,
            not (random or biased or penalised or special or params.min_tokens or params.logprobs is not None),
            *(random, random and params.seed is not None, biased, penalised, special),
        )
        if biased or params.min_tokens or params.seed is not None:
            bias, stops = dict(params.logit_bias), {*self._eos_token_ids, *params.stop_token_ids}
            stopping = np.array([token for token in stops if token < self._vocab_size], np.int64)
            self._extras[row] = (
                np.array(list(bias), np.int64),
                np.array(list(bias.values())),
                stopping,
                generation.generator,
            )
        if penalised:
            known = np.array(generation.token_ids)
            self._histories.append((row, known[:prompt], known[prompt:]))

    def build_metadata(self, rows: np.ndarray, lengths: np.ndarray) -> SamplingMetadata:
        """`lengths` count the tokens that are still pending. `rows` must never be changed."""
        if self._plain and self._plain.rows is rows:
            return self._plain
        settings = self._settings.take(rows)
        if settings["plain"].all():
            self._plain = SamplingMetadata(rows, settings, [], {}, [])
            return self._plain
        biases = [(at, *self._extras[rows[at]][:2]) for at in np.flatnonzero(settings["biased"]).tolist()]
        for at in np.flatnonzero(lengths < settings["floor"]).tolist():
            stopping = self._extras[rows[at]][2]
            biases.append((at, stopping, np.full(len(stopping), -np.inf)))
        seeded = enumerate(rows[settings["random"]].tolist())
        own = (
            {at: self._extras[row][3] for at, row in seeded if self._settings["seeded"][row]}
            if settings["seeded"].any()
            else {}
        )
        histories, self._histories = self._histories, []
        special = [(at, self._special[rows[at]]) for at in np.flatnonzero(settings["special"]).tolist()]
        return SamplingMetadata(
            *(rows, settings, biases, {at: each for at, each in own.items() if each}, histories),
            constrained=[(at, each.constraint) for at, each in special if each.constraint is not None],
            pooling=[(at, each) for at, each in special if each.pools],
        )

    def sample(self, logits: Tensor, draws: SamplingMetadata) -> list[Values]:
        """Takes float32 `[n, vocab_size]`, which it may change, and gives the tokens.

        If any rows want them, then come for those, from the model's own distribution: the ids and the log-probabilities
        of the token and of the likeliest ones, and the token's rank.
        """
        settings = draws.settings
        if settings["plain"].all():
            return [_likeliest(logits)]
        wants = self._index(settings["logprobs"] >= 0)
        logprobs = None if wants is None else logits.index_select(0, wants).log_softmax(dim=-1)
        if draws.biases:
            places = np.concatenate([at * self._vocab_size + tokens for at, tokens, _ in draws.biases])
            amounts = np.concatenate([own for *_, own in draws.biases]).astype(np.float32)
            logits.view(-1).index_add_(0, upload(places, self._device), upload(amounts, self._device))
        for row, prompt, output in draws.histories:
            counts = 2 * np.bincount(output, minlength=self._vocab_size)
            counts[prompt] |= 1
            self._seen[row] = upload(counts.astype(np.int32), self._device)
        penalised = settings["penalised"]
        rows = upload(draws.rows[penalised].astype(np.int64), self._device) if penalised.any() else None
        if rows is not None:
            seen = self._seen.index_select(0, rows)
            self._change(logits, settings, penalised, lambda own, theirs: self._penalise(own, theirs, seen))
        if draws.constrained:
            mask_logits(logits, draws.constrained)
        tokens = argmax(logits)
        if (random := self._index(settings["random"])) is not None:
            tokens.index_copy_(
                0, random, self._draw(logits.index_select(0, random), settings[settings["random"]], draws)
            )
        if rows is not None and (own := self._index(penalised)) is not None:
            places_seen = rows * self._vocab_size + tokens.index_select(0, own)
            self._seen.view(-1).index_add_(0, places_seen, torch.full_like(rows, 2, dtype=torch.int32))
        if wants is None or logprobs is None:
            return [tokens]
        chosen = tokens.index_select(0, wants)[:, None]
        ids = torch.cat([chosen, logprobs.topk(int(settings["logprobs"].max())).indices], dim=1)
        values = logprobs.gather(1, ids)
        return [tokens, ids, values, (logprobs > values[:, :1]).sum(dim=-1) + 1]

    def _generator(self, seed: int) -> torch.Generator:
        return torch.Generator(self._device if self._device.type == "cuda" else "cpu").manual_seed(seed % 2**64)

    def _index(self, mask: np.ndarray) -> Tensor | None:
        return upload(np.flatnonzero(mask), self._device) if mask.any() else None

    def _column(self, values: np.ndarray) -> Tensor:
        return upload(values.copy(), self._device)[:, None]

    def _change(
        self, values: Tensor, settings: np.ndarray, mask: np.ndarray, how: Callable[[Tensor, np.ndarray], object]
    ) -> None:
        """Lets `how` change some rows in place."""
        if mask.all():
            how(values, settings)
        elif (index := self._index(mask)) is not None:
            how(part := values.index_select(0, index), settings[mask])
            values.index_copy_(0, index, part)

    def _penalise(self, logits: Tensor, settings: np.ndarray, seen: Tensor) -> None:
        repetition = torch.where(seen > 0, self._column(settings["repetition_penalty"]), 1.0)
        logits.copy_(torch.where(logits > 0, logits / repetition, logits * repetition).clamp_(max=_FLOAT32.max))
        logits -= (seen >> 1) * self._column(settings["frequency_penalty"])
        logits -= (seen > 1) * self._column(settings["presence_penalty"])

    def _draw(self, logits: Tensor, settings: np.ndarray, draws: SamplingMetadata) -> Tensor:
        """Lets each token wait an exponential time at a rate of its weight, and takes the first to come.

        Unlike a search of the cumulative sum, this seldom changes its answer when the logits differ in their
        last bits, as they do from one batch size to another. Tokens that tie with the last one kept are kept too.
        """
        weights = logits.sub_(logits.amax(dim=-1, keepdim=True)).div_(self._column(settings["temperature"]))
        self._change(weights, settings, settings["top_k"] > 0, self._keep_top_k)
        weights.exp_()
        self._change(weights, settings, settings["min_p"] > 0, self._keep_min_p)
        self._change(weights, settings, settings["top_p"] < 1, self._keep_top_p)
        uniform = torch.empty_like(weights)
        if len(draws.generators) < len(uniform):
            uniform.uniform_(generator=self._shared)
        for at, generator in draws.generators.items():
            uniform[at].uniform_(generator=generator)
        return argmax(weights.div_(uniform.clamp_(min=_FLOAT32.tiny).log_().neg_()))

    def _keep_top_k(self, scores: Tensor, settings: np.ndarray) -> None:
        cutoffs = scores.topk(int(settings["top_k"].max())).values.gather(1, self._column(settings["top_k"] - 1))
        scores.masked_fill_(scores < cutoffs, -torch.inf)

    def _keep_min_p(self, weights: Tensor, settings: np.ndarray) -> None:
        """The likeliest token's weight is 1."""
        weights.masked_fill_(weights < self._column(settings["min_p"]), 0)

    def _keep_top_p(self, weights: Tensor, settings: np.ndarray) -> None:
        # NumPy sorts twenty times as fast as torch does on a CPU.
        ranked = (
            torch.from_numpy(np.sort(weights.numpy())).flip(-1)
            if weights.is_cpu
            else weights.sort(descending=True).values
        )
        sums = ranked.cumsum(dim=-1)
        last_kept = (sums[:, :-1] < sums[:, -1:] * self._column(settings["top_p"])).sum(dim=-1, keepdim=True)
        weights.masked_fill_(weights < ranked.gather(1, last_kept), 0)


def argmax(values: Tensor) -> Tensor:
    return torch.as_tensor(_likeliest(values))


def _likeliest(values: Tensor) -> Values:
    """NumPy's argmax is vectorised on a CPU, and torch's is not."""
    return values.numpy().argmax(axis=-1) if values.is_cpu else values.argmax(dim=-1)
