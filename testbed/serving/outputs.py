"""What `LLM.generate`, `LLM.beam_search` and `LLM.embed` return, shaped as vLLM's outputs are."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Logprob:
    """A token's log-probability at one position."""

    # In the model's own distribution, before any penalty or temperature.
    logprob: float
    # The likeliest token's is 1.
    rank: int
    decoded_token: str | None = None


@dataclass(frozen=True)
class CompletionOutput:
    """One of a prompt's `n` answers."""

    index: int
    text: str
    # With the token that stopped it, if one did. That token is not in `text`.
    token_ids: list[int]
    # "stop" or "length", or "error" if its grammar could not be followed.
    finish_reason: str
    # The stop token or string, or the error; None for the end-of-sequence token or the length.
    stop_reason: int | str | None
    # If they were asked for: at each position, those of the token and of the likeliest ones, by id.
    logprobs: list[dict[int, Logprob]] | None = None
    cumulative_logprob: float | None = None


@dataclass(frozen=True)
class RequestOutput:
    """A prompt and its answers."""

    request_id: str
    # None if the prompt was given as token ids.
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    # Prefix hits at first admission.
    num_cached_tokens: int
    num_preemptions: int
    finished: bool = True


@dataclass(frozen=True)
class BeamSearchSequence:
    """One beam."""

    # `prompt_token_ids`, and `prompt` and `cache_salt` if they were given.
    orig_prompt: dict[str, Any]
    # The prompt and then the new tokens, with the end-of-sequence token if one ended it.
    tokens: list[int]
    # For each new token, the candidates at its position, by id.
    logprobs: list[dict[int, Logprob]]
    # The name of its adapter.
    lora_request: str | None = None
    # The sum over the new tokens, without the length penalty.
    cum_logprob: float = 0.0
    # Of all of `tokens`. None if the model has no tokenizer.
    text: str | None = None
    # As in vLLM, "length" if it reached the model's length, and otherwise None.
    finish_reason: str | None = None
    # Always None, as in vLLM, since a search has no stop strings or stop tokens.
    stop_reason: int | str | None = None


@dataclass(frozen=True)
class BeamSearchOutput:
    """A prompt's `beam_width` best beams, and the best of them first."""

    sequences: list[BeamSearchSequence]


@dataclass(frozen=True)
class EmbeddingOutput:
    """One prompt's vector."""

    # The final state of the prompt's last token, scaled to a length of 1.
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass(frozen=True)
class EmbeddingRequestOutput:
    """A prompt and its embedding."""

    request_id: str
    outputs: EmbeddingOutput
    prompt_token_ids: list[int]
    num_cached_tokens: int
    finished: bool = True
