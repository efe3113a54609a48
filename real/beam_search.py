"""Beam search, as vLLM does it: in each round, every live beam is a request for one token.

The scheduler needs to know nothing of beams. A request finds the full blocks of the beam that it extends by their
keys, and computes the tokens after them.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from testbed.errors import InputError
from testbed.real.engine import Engine
from testbed.real.output_processor import RequestState
from testbed.serving.answers import check_prompt, requests_for
from testbed.serving.outputs import BeamSearchSequence
from testbed.serving.params import CANDIDATES_PER_BEAM_WIDTH, BeamSearchParams, SamplingParams
from testbed.serving.prompts import Prompt


class BeamSearch:
    """The search for one prompt. Until it `is_done`, run the states of `next_round` and then call `advance`."""

    def __init__(
        self, engine: Engine, ids: Iterator[int], params: BeamSearchParams, prompt: Prompt, priority: int, adapter: str
    ) -> None:
        """`ids` gives the ids of its requests. Raises `InputError` if the engine could not finish the search."""
        self._config = engine.config
        self._ids = ids
        self._params = params
        num_candidates = CANDIDATES_PER_BEAM_WIDTH * params.beam_width
        self._step_params = SamplingParams(
            temperature=params.temperature, max_tokens=1, logprobs=num_candidates, ignore_eos=True
        )
        self._priority = priority
        self._adapter = adapter
        model = engine.model.config
        self._eos_token_ids = () if params.ignore_eos else model.eos_token_ids
        check_prompt(prompt.token_ids, self._config, model.vocab_size)
        self.max_rounds = min(params.max_tokens, self._config.max_model_len - len(prompt.token_ids))
        self._check_longest_request(len(prompt.token_ids) + self.max_rounds - 1)
        self._salt = prompt.cache_salt
        if not self._config.enable_prefix_caching:
            # The beams still look for each other's blocks, and nothing else may find them.
            self._salt = f"beams {next(ids)}"
        self._live = [BeamSearchSequence(prompt.as_mapping(), prompt.token_ids, [], adapter or None)]
        self._ended: list[BeamSearchSequence] = []
        # The request of each live beam, in the present round.
        self._states: list[RequestState] = []

    def _check_longest_request(self, tokens: int) -> None:
        if tokens > self._config.max_prompt_tokens:
            raise InputError(
                f"A beam may be a prompt of {tokens} tokens. Without chunked prefill it must fit the "
                f"max_num_batched_tokens of {self._config.max_num_batched_tokens}. "
                "Lower max_tokens, or give enable_chunked_prefill=True."
            )

    @property
    def is_done(self) -> bool:
        return not self._live or len(self._live[0].logprobs) == self.max_rounds

    def next_round(self) -> list[RequestState]:
        """Returns a new request for each live beam."""
        self._states = list(map(self._new_state, self._live))
        return self._states

    def advance(self) -> None:
        """Extends each live beam by each of its candidate tokens. The best of those that have not ended live on."""
        unended = []
        for beam, state in zip(self._live, self._states, strict=True):
            (candidates,) = state.logprobs
            logprobs = [*beam.logprobs, candidates]
            for token_id, candidate in candidates.items():
                cum_logprob = beam.cum_logprob + candidate.logprob
                longer = replace(beam, tokens=[*beam.tokens, token_id], logprobs=logprobs, cum_logprob=cum_logprob)
                if token_id in self._eos_token_ids:
                    self._ended.append(longer)
                else:
                    unended.append(longer)
        self._ended = self._best_of(self._ended)
        self._live = self._best_of(unended)
        if self._live and len(self._live[0].tokens) == self._config.max_model_len:
            self._live = [replace(beam, finish_reason="length") for beam in self._live]

    def best_beams(self) -> list[BeamSearchSequence]:
        """Returns the best beams so far, ended or not, and the best of them first."""
        return self._best_of(self._ended + self._live)

    def _new_state(self, beam: BeamSearchSequence) -> RequestState:
        ((request, token_ids),) = requests_for(
            beam.tokens, self._step_params, self._salt, self._priority, self._config, self._ids, self._adapter
        )
        request.has_siblings = True
        return RequestState(request, token_ids, self._step_params)

    def _best_of(self, beams: Sequence[BeamSearchSequence]) -> list[BeamSearchSequence]:
        return sorted(beams, key=self._sort_key, reverse=True)[: self._params.beam_width]

    def _sort_key(self, beam: BeamSearchSequence) -> tuple[float, float]:
        """Orders beams as `cum_logprob / new_tokens ** length_penalty` does, in logarithms so that nothing overflows.

        The second part keeps beams of one length in order, where rounding makes the first part equal.
        """
        if beam.cum_logprob >= 0:
            return math.inf, beam.cum_logprob
        log_divisor = self._params.length_penalty * math.log(len(beam.logprobs))
        return log_divisor - math.log(-beam.cum_logprob), beam.cum_logprob
