"""Picks each request's next token from its logits, with different settings in one batch, and in vLLM's order."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from testbed.real.output_processor import RequestState
from testbed.real.structured.constraints import Constraint, mask_logits
from testbed.real.worker.transfers import Values, upload

_FLOAT32 = torch.finfo(torch.float32)
# One row's settings.
_SETTINGS = np.dtype(
    [
        ("temperature", np.float32),
        ("top_p", np.float32),
        ("min_p", np.float32),
        ("presence_penalty", np.float32),
        ("frequency_penalty", np.float32),
        ("repetition_penalty", np.float32),
        ("top_k", np.int64),
        ("logprobs", np.int64),  # -1 for none.
        ("min_length", np.int64),  # With its prompt. Until the request is this long, no token may end it.
        ("stop_check", np.int64),  # `RequestState.stop_check`, for the output processor.
        ("argmax_only", np.bool_),  # Nothing below applies, nor do `logprobs` and `min_length`.
        ("random", np.bool_),
        ("seeded", np.bool_),
        ("biased", np.bool_),
        ("penalised", np.bool_),
        ("needs_state", np.bool_),  # It has a grammar, or it pools.
    ]
)


class LogitBias(NamedTuple):
    """Amounts to add to some tokens' logits, in one row of a step's logits."""

    logits_row: int
    token_ids: np.ndarray
    amounts: np.ndarray


class TokenHistory(NamedTuple):
    """The tokens so far of a request with penalties that has just been given a row."""

    row: int
    prompt: np.ndarray
    output: np.ndarray


class SamplingMetadata(NamedTuple):
    """The rows that sample in one step, as they were when it was scheduled."""

    rows: np.ndarray
    settings: np.ndarray
    biases: list[LogitBias]
    # Those of seeded requests, by their index among the rows that sample at random.
    generators: dict[int, torch.Generator]
    histories: list[TokenHistory]
    # These two pair a row of the logits with its request's grammar, or with a request that pools.
    constrained: Sequence[tuple[int, Constraint]] = ()
    pooling: Sequence[tuple[int, RequestState]] = ()


class _RowExtras(NamedTuple):
    """The settings of a row that are not single numbers."""

    bias_token_ids: np.ndarray
    bias_amounts: np.ndarray
    stop_token_ids: np.ndarray
    generator: torch.Generator | None


class Sampler:
    """Keeps each request's settings in its row, and samples a batch. Unseeded requests share one random stream."""

    def __init__(self, device: torch.device, num_rows: int, vocab_size: int, eos_token_ids: Collection[int]) -> None:
        self._device = device
        self._vocab_size = vocab_size
        self._eos_token_ids = {token for token in eos_token_ids if token < vocab_size}
        self._settings = np.zeros(num_rows, _SETTINGS)
        self._extras: dict[int, _RowExtras] = {}
        # Only of the rows with `needs_state`.
        self._state_by_row: dict[int, RequestState] = {}
        # Twice how often each token is in a row's output, and one more if it is in its prompt.
        self._token_counts = torch.empty(num_rows, vocab_size, dtype=torch.int32, device=device)
        self.reset(0)

    def reset(self, seed: int) -> None:
        self._shared_generator = self._new_generator(seed)
        self._new_histories: list[TokenHistory] = []
        # The last metadata that needed only an argmax. It serves the same `rows` until a request is added.
        self._argmax_metadata: SamplingMetadata | None = None

    def add_request(self, row: int, state: RequestState) -> None:
        """Puts a request's settings in its row. It must have no token pending."""
        params = state.params
        prompt_tokens = state.request.prompt_tokens
        is_seeded = params.seed is not None
        if params.seed is not None and state.generator is None:
            state.generator = self._new_generator(params.seed + state.index)
            if not params.is_greedy:
                self._skip_draws(state.generator, len(state.token_ids) - prompt_tokens)
        penalties = (params.presence_penalty, params.frequency_penalty, params.repetition_penalty)
        is_penalised = penalties != (0, 0, 1)
        is_random = not params.is_greedy
        is_biased = bool(params.logit_bias)
        needs_state = state.constraint is not None or state.pools
        changes_logits = is_biased or is_penalised or params.min_tokens
        is_argmax_only = not (is_random or changes_logits or needs_state or params.logprobs is not None)
        top_k = params.top_k if params.top_k < self._vocab_size else 0
        num_logprobs = -1 if params.logprobs is None else min(params.logprobs, self._vocab_size)
        self._settings[row] = (
            min(params.temperature, _FLOAT32.max),
            params.top_p,
            params.min_p,
            *penalties,
            top_k,
            num_logprobs,
            prompt_tokens + params.min_tokens,
            state.stop_check,
            is_argmax_only,
            is_random,
            is_random and is_seeded,
            is_biased,
            is_penalised,
            needs_state,
        )
        self._argmax_metadata = None
        self._state_by_row.pop(row, None)
        if needs_state:
            self._state_by_row[row] = state
        if is_biased or params.min_tokens or is_seeded:
            self._extras[row] = self._row_extras(state)
        if is_penalised:
            token_ids = np.array(state.token_ids)
            self._new_histories.append(TokenHistory(row, token_ids[:prompt_tokens], token_ids[prompt_tokens:]))

    def build_metadata(self, rows: np.ndarray, lengths: np.ndarray) -> SamplingMetadata:
        """Returns what `sample` needs for these rows, which must never be changed. `lengths` count pending tokens."""
        if self._argmax_metadata and self._argmax_metadata.rows is rows:
            return self._argmax_metadata
        settings = self._settings.take(rows)
        if settings["argmax_only"].all():
            self._argmax_metadata = SamplingMetadata(rows, settings, [], {}, [])
            return self._argmax_metadata

        constrained = []
        pooling = []
        for index in np.flatnonzero(settings["needs_state"]).tolist():
            state = self._state_by_row[rows[index]]
            if state.constraint is not None:
                constrained.append((index, state.constraint))
            if state.pools:
                pooling.append((index, state))
        histories = self._new_histories
        self._new_histories = []
        biases = self._biases(rows, settings, lengths)
        generators = self._seeded_generators(rows, settings)
        return SamplingMetadata(rows, settings, biases, generators, histories, constrained, pooling)

    def sample(self, logits: Tensor, metadata: SamplingMetadata) -> list[Values]:
        """Samples from float32 `[n, vocab_size]`, which it may change. Returns a list that begins with the tokens.

        If any rows want log-probabilities, three more follow for those, from the model's unchanged distribution: the
        ids of the token and of the likeliest ones, their log-probabilities, and the token's rank.
        """
        settings = metadata.settings
        if settings["argmax_only"].all():
            return [_fast_argmax(logits)]
        logprob_indices = self._indices_where(settings["logprobs"] >= 0)
        if logprob_indices is None:
            return [self._pick_tokens(logits, metadata)]

        logprobs = logits.index_select(0, logprob_indices).log_softmax(dim=-1)
        tokens = self._pick_tokens(logits, metadata)
        chosen = tokens.index_select(0, logprob_indices)[:, None]
        ids = torch.cat([chosen, logprobs.topk(int(settings["logprobs"].max())).indices], dim=1)
        values = logprobs.gather(1, ids)
        ranks = (logprobs > values[:, :1]).sum(dim=-1) + 1
        return [tokens, ids, values, ranks]

    def take_back(
        self,
        metadata: SamplingMetadata,
        tokens: np.ndarray,
        is_dropped: np.ndarray,
        generator_states: Mapping[int, Tensor],
    ) -> None:
        """Undoes what `sample` did to the penalties and the seeded generators of the rows whose token is dropped.

        `generator_states` are those of `metadata.generators` from before it.
        """
        settings = metadata.settings
        for index, generator in metadata.generators.items():
            if is_dropped[settings["random"]][index]:
                generator.set_state(generator_states[index])
        was_counted = is_dropped & settings["penalised"]
        if was_counted.any():
            rows = upload(metadata.rows[was_counted].astype(np.int64), self._device)
            self._count_output_tokens(rows, upload(tokens[was_counted], self._device), times=-1)

    def _row_extras(self, state: RequestState) -> _RowExtras:
        bias = dict(state.params.logit_bias)
        stop_token_ids = {*self._eos_token_ids, *state.params.stop_token_ids}
        return _RowExtras(
            bias_token_ids=np.array(list(bias), np.int64),
            bias_amounts=np.array(list(bias.values())),
            stop_token_ids=np.array([token for token in stop_token_ids if token < self._vocab_size], np.int64),
            generator=state.generator,
        )

    def _biases(self, rows: np.ndarray, settings: np.ndarray, lengths: np.ndarray) -> list[LogitBias]:
        """Returns each row's `logit_bias`, and a ban on the stop tokens of those that are short of `min_tokens`."""
        biases = []
        for index in np.flatnonzero(settings["biased"]).tolist():
            extras = self._extras[rows[index]]
            biases.append(LogitBias(index, extras.bias_token_ids, extras.bias_amounts))
        for index in np.flatnonzero(lengths < settings["min_length"]).tolist():
            stop_token_ids = self._extras[rows[index]].stop_token_ids
            biases.append(LogitBias(index, stop_token_ids, np.full(len(stop_token_ids), -np.inf)))
        return biases

    def _seeded_generators(self, rows: np.ndarray, settings: np.ndarray) -> dict[int, torch.Generator]:
        generators: dict[int, torch.Generator] = {}
        if not settings["seeded"].any():
            return generators
        is_seeded = self._settings["seeded"]
        for index, row in enumerate(rows[settings["random"]].tolist()):
            if is_seeded[row]:
                generator = self._extras[row].generator
                assert generator
                generators[index] = generator
        return generators

    def _pick_tokens(self, logits: Tensor, metadata: SamplingMetadata) -> Tensor:
        """Applies biases, penalties and grammars, and then takes each row's likeliest token or a random one."""
        settings = metadata.settings
        if metadata.biases:
            self._apply_biases(logits, metadata.biases)
        for history in metadata.histories:
            self._load_history(history)
        is_penalised = settings["penalised"]
        penalised_rows = None
        if is_penalised.any():
            penalised_rows = upload(metadata.rows[is_penalised].astype(np.int64), self._device)
            token_counts = self._token_counts.index_select(0, penalised_rows)
            self._apply_where(is_penalised, logits, settings, partial(self._apply_penalties, token_counts))
        if metadata.constrained:
            mask_logits(logits, metadata.constrained)

        tokens = argmax(logits)
        random_indices = self._indices_where(settings["random"])
        if random_indices is not None:
            random_settings = settings[settings["random"]]
            drawn = self._random_sample(logits.index_select(0, random_indices), random_settings, metadata.generators)
            tokens.index_copy_(0, random_indices, drawn)
        if penalised_rows is not None:
            penalised_indices = upload(np.flatnonzero(is_penalised), self._device)
            self._count_output_tokens(penalised_rows, tokens.index_select(0, penalised_indices))
        return tokens

    def _apply_biases(self, logits: Tensor, biases: list[LogitBias]) -> None:
        flat_indices = np.concatenate([bias.logits_row * self._vocab_size + bias.token_ids for bias in biases])
        amounts = np.concatenate([bias.amounts for bias in biases]).astype(np.float32)
        logits.view(-1).index_add_(0, upload(flat_indices, self._device), upload(amounts, self._device))

    def _load_history(self, history: TokenHistory) -> None:
        counts = 2 * np.bincount(history.output, minlength=self._vocab_size)
        counts[history.prompt] |= 1
        self._token_counts[history.row] = upload(counts.astype(np.int32), self._device)

    def _count_output_tokens(self, rows: Tensor, tokens: Tensor, times: int = 1) -> None:
        flat_indices = rows * self._vocab_size + tokens
        self._token_counts.view(-1).index_add_(0, flat_indices, torch.full_like(rows, 2 * times, dtype=torch.int32))

    def _apply_penalties(self, token_counts: Tensor, logits: Tensor, settings: np.ndarray) -> None:
        """Applies the repetition penalty to the prompt's and the output's tokens, and the other two to the output's."""
        repetition = torch.where(token_counts > 0, self._column(settings["repetition_penalty"]), 1.0)
        logits.copy_(torch.where(logits > 0, logits / repetition, logits * repetition).clamp_(max=_FLOAT32.max))
        logits -= (token_counts >> 1) * self._column(settings["frequency_penalty"])
        logits -= (token_counts > 1) * self._column(settings["presence_penalty"])

    def _random_sample(self, logits: Tensor, settings: np.ndarray, generators: dict[int, torch.Generator]) -> Tensor:
        """Draws a token for each row: each waits an exponential time at a rate of its weight, and the first wins.

        Unlike a search of the cumulative sum, this seldom changes its answer when the logits differ in their
        last bits, as they do from one batch size to another. The filters also keep tokens that tie with the last kept.
        """
        weights = logits.sub_(logits.amax(dim=-1, keepdim=True)).div_(self._column(settings["temperature"]))
        self._apply_where(settings["top_k"] > 0, weights, settings, self._apply_top_k)
        weights.exp_()
        self._apply_where(settings["min_p"] > 0, weights, settings, self._apply_min_p)
        self._apply_where(settings["top_p"] < 1, weights, settings, self._apply_top_p)
        uniform = torch.empty_like(weights)
        if len(generators) < len(uniform):
            uniform.uniform_(generator=self._shared_generator)
        for index, generator in generators.items():
            uniform[index].uniform_(generator=generator)
        exponential = uniform.clamp_(min=_FLOAT32.tiny).log_().neg_()
        return argmax(weights.div_(exponential))

    def _apply_top_k(self, scores: Tensor, settings: np.ndarray) -> None:
        top_scores = scores.topk(int(settings["top_k"].max())).values
        cutoffs = top_scores.gather(1, self._column(settings["top_k"] - 1))
        scores.masked_fill_(scores < cutoffs, -torch.inf)

    def _apply_min_p(self, weights: Tensor, settings: np.ndarray) -> None:
        # The likeliest token's weight is 1, so `min_p` itself is the cutoff.
        weights.masked_fill_(weights < self._column(settings["min_p"]), 0)

    def _apply_top_p(self, weights: Tensor, settings: np.ndarray) -> None:
        if weights.is_cpu:
            # NumPy sorts twenty times as fast as torch does on a CPU.
            ranked = torch.from_numpy(np.sort(weights.numpy())).flip(-1)
        else:
            ranked = weights.sort(descending=True).values
        sums = ranked.cumsum(dim=-1)
        last_kept = (sums[:, :-1] < sums[:, -1:] * self._column(settings["top_p"])).sum(dim=-1, keepdim=True)
        weights.masked_fill_(weights < ranked.gather(1, last_kept), 0)

    def _apply_where(
        self, mask: np.ndarray, values: Tensor, settings: np.ndarray, apply: Callable[[Tensor, np.ndarray], object]
    ) -> None:
        """Lets `apply` change, in place, the rows of `values` that the mask selects."""
        if mask.all():
            apply(values, settings)
            return
        indices = self._indices_where(mask)
        if indices is not None:
            selected = values.index_select(0, indices)
            apply(selected, settings[mask])
            values.index_copy_(0, indices, selected)

    def _indices_where(self, mask: np.ndarray) -> Tensor | None:
        """Returns the indices that the mask selects, on the device, or None if there are none."""
        if not mask.any():
            return None
        return upload(np.flatnonzero(mask), self._device)

    def _column(self, values: np.ndarray) -> Tensor:
        """Uploads one setting of each row, as `[n, 1]`."""
        return upload(values.copy(), self._device)[:, None]

    def _skip_draws(self, generator: torch.Generator, tokens: int) -> None:
        """Draws as `_random_sample` has on other replicas, for the tokens that a request brings along."""
        if tokens:
            uniform = torch.empty(self._vocab_size, dtype=torch.float32, device=generator.device)
            for _ in range(tokens):
                uniform.uniform_(generator=generator)

    def _new_generator(self, seed: int) -> torch.Generator:
        device = self._device if self._device.type == "cuda" else "cpu"
        return torch.Generator(device).manual_seed(seed % 2**64)


def argmax(values: Tensor) -> Tensor:
    """Returns the index of each row's largest value, by the fastest way on the device."""
    return torch.as_tensor(_fast_argmax(values))


def _fast_argmax(values: Tensor) -> Values:
    if values.is_cpu:
        # NumPy's argmax is vectorised on a CPU, and torch's is not.
        return values.numpy().argmax(axis=-1)
    return values.argmax(dim=-1)
