"""How one request is sampled and when it stops, and the settings of a beam search."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any

from testbed.config.distributions import MAX_TOKENS
from testbed.errors import InputError, choices_hint
from testbed.serving.structured import StructuredOutputsParams

_GREEDY_BELOW_TEMPERATURE = 1e-5
MAX_LOGPROBS = 20
_MAX_ANSWERS = 16_384
_MAX_BIAS = 100.0
_MAX_INT64 = 2**63 - 1
DEFAULT_MAX_TOKENS = 16
# As in vLLM and transformers: enough to fill the beams again, even if half of the candidates end.
CANDIDATES_PER_BEAM_WIDTH = 2

_UNSUPPORTED_VLLM_FIELDS = frozenset(
    {
        "allowed_token_ids",
        "bad_words",
        "best_of",
        "detokenize",
        "extra_args",
        "guided_decoding",
        "logits_processors",
        "output_kind",
        "prompt_logprobs",
        "spaces_between_special_tokens",
        "truncate_prompt_tokens",
        "use_beam_search",
    }
)
# vLLM's other beam search parameters, each with the values at which it does nothing.
_UNSUPPORTED_BEAM_FIELDS: dict[str, tuple[object, ...]] = {
    "allowed_token_ids": (None,),
    "include_stop_str_in_output": (False,),
    "structured_outputs": (None,),
    "watermarking": (None, False),
}


@dataclass(frozen=True, init=False)
class SamplingParams:
    """Sampling settings, with vLLM's names and defaults. A bad or unsupported one raises InputError."""

    temperature: float
    """0 always takes the likeliest token."""
    top_p: float
    """Keep the fewest likeliest tokens whose probabilities reach this sum. Applied after `top_k`."""
    top_k: int
    """Keep this many of the likeliest tokens. 0 or -1 keeps all."""
    seed: int | None
    """Gives the request random numbers of its own, whatever else is running. -1 is read as None."""
    max_tokens: int | None
    """None goes on to the model's length."""
    stop: tuple[str, ...]
    stop_token_ids: tuple[int, ...]
    ignore_eos: bool
    skip_special_tokens: bool
    include_stop_str_in_output: bool
    n: int
    """Answers to each prompt. Answer i has the seed `seed` + i."""
    min_p: float
    """Drop the tokens that are less likely than this share of the likeliest."""
    presence_penalty: float
    """Taken off the logit of each token in the output so far."""
    frequency_penalty: float
    """Taken off once for each time that it is there."""
    repetition_penalty: float
    """Divides the positive logits, and multiplies the negative, of the tokens in the prompt or the output."""
    logit_bias: tuple[tuple[int, float], ...]
    """Tokens, and what is added to their logits, which is cut to within 100."""
    min_tokens: int
    """So many tokens come before any that ends the request."""
    logprobs: int | None
    """Report each token's log-probability, and those of this many likeliest ones."""
    structured_outputs: StructuredOutputsParams | None
    """The answer's shape. With `ignore_eos`, another such answer follows each end-of-sequence token."""

    def __init__(
        self,
        *,
        temperature: float = 1.0,
        top_p: float = 1.0,
        top_k: int = 0,
        seed: int | None = None,
        max_tokens: int | None = DEFAULT_MAX_TOKENS,
        stop: str | Sequence[str] | None = None,
        stop_token_ids: Sequence[int] | None = None,
        ignore_eos: bool = False,
        skip_special_tokens: bool = True,
        include_stop_str_in_output: bool = False,
        n: int = 1,
        min_p: float = 0.0,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        repetition_penalty: float = 1.0,
        logit_bias: Mapping[int, float] | None = None,
        min_tokens: int = 0,
        logprobs: int | None = None,
        structured_outputs: StructuredOutputsParams | Mapping[str, Any] | None = None,
        **unsupported: object,
    ) -> None:
        if unsupported:
            name = next(iter(unsupported))
            if name in _UNSUPPORTED_VLLM_FIELDS:
                raise InputError(f"The sampling parameter {name} is not supported. Leave it out.")
            known = (field.name for field in fields(self))
            raise InputError(f"{name} is not a sampling parameter. {choices_hint(name, known)}")

        if not (_is_number(top_p) and 0 < top_p <= 1):
            raise _invalid("top_p", top_p, "a number above 0 and at most 1")
        stops = _as_tuple("stop", [stop] if isinstance(stop, str) else stop)
        if not all(isinstance(text, str) and text for text in stops):
            raise _invalid("stop", stop, "a string that is not empty, or a list of them")
        seed = _optional_integer("seed", seed, minimum=-(2**63))
        if seed == -1:
            seed = None

        # The class is frozen, so that requests can share one instance.
        vars(self).update(
            temperature=_temperature(temperature),
            top_p=float(top_p),
            top_k=_integer("top_k", top_k, minimum=-1),
            seed=seed,
            max_tokens=_optional_integer("max_tokens", max_tokens, minimum=1),
            stop=stops,
            stop_token_ids=tuple(
                _integer("each of stop_token_ids", token_id, minimum=0)
                for token_id in _as_tuple("stop_token_ids", stop_token_ids)
            ),
            ignore_eos=_flag("ignore_eos", ignore_eos),
            skip_special_tokens=_flag("skip_special_tokens", skip_special_tokens),
            include_stop_str_in_output=_flag("include_stop_str_in_output", include_stop_str_in_output),
            n=_integer("n", n, 1, _MAX_ANSWERS),
            min_p=_number_within("min_p", min_p, 0, 1),
            presence_penalty=_number_within("presence_penalty", presence_penalty, -2, 2),
            frequency_penalty=_number_within("frequency_penalty", frequency_penalty, -2, 2),
            repetition_penalty=_number_within("repetition_penalty", repetition_penalty, 1e-6, 1e6),
            logit_bias=_biases(logit_bias),
            min_tokens=_integer("min_tokens", min_tokens, 0, MAX_TOKENS),
            logprobs=_optional_integer("logprobs", logprobs, 0, MAX_LOGPROBS),
            structured_outputs=None if structured_outputs is None else StructuredOutputsParams.of(structured_outputs),
        )
        if self.structured_outputs:
            self.check_constrainable()
        if self.min_tokens > (self.max_tokens or MAX_TOKENS):
            raise _invalid("min_tokens", min_tokens, f"at most max_tokens, which is {max_tokens}")
        if self.n > 1 and self.is_greedy:
            raise _invalid("n", n, "1 at a temperature of 0, where all answers are the same")

    def check_constrainable(self) -> None:
        """Checks that these settings can be used with a grammar. Raises `InputError`."""
        if self.min_tokens:
            raise _invalid("min_tokens", self.min_tokens, "0 under a grammar, which may allow nothing but the end")

    @property
    def is_greedy(self) -> bool:
        """Whether the temperature is 0, or so near it that dividing by it could overflow."""
        return self.temperature < _GREEDY_BELOW_TEMPERATURE


@dataclass(frozen=True, init=False)
class BeamSearchParams:
    """Beam search settings, with vLLM's names and defaults. A bad or unsupported one raises InputError."""

    beam_width: int
    """So many beams are kept after each token, and returned."""
    max_tokens: int
    ignore_eos: bool
    temperature: float
    """Changes no score. Above 0, a token drawn at this temperature joins each beam's candidates."""
    length_penalty: float
    """A beam's score is its log-probability over its count of new tokens to this power. Higher favours longer beams."""
    skip_special_tokens: bool

    def __init__(
        self,
        beam_width: int,
        max_tokens: int,
        ignore_eos: bool = False,
        temperature: float = 0.0,
        length_penalty: float = 1.0,
        *,
        skip_special_tokens: bool = True,
        **unsupported: object,
    ) -> None:
        for name, value in unsupported.items():
            if name not in _UNSUPPORTED_BEAM_FIELDS:
                known = (field.name for field in fields(self))
                raise InputError(f"{name} is not a beam search parameter. {choices_hint(name, known)}")
            if not any(value is unused for unused in _UNSUPPORTED_BEAM_FIELDS[name]):
                raise InputError(f"The beam search parameter {name} is not supported. Leave it out.")
        if not (_is_number(length_penalty) and -math.inf < length_penalty < math.inf):
            raise _invalid("length_penalty", length_penalty, "a finite number")
        vars(self).update(
            beam_width=_integer("beam_width", beam_width, 1, MAX_LOGPROBS // CANDIDATES_PER_BEAM_WIDTH),
            max_tokens=_integer("max_tokens", max_tokens, minimum=1),
            ignore_eos=_flag("ignore_eos", ignore_eos),
            temperature=_temperature(temperature),
            length_penalty=float(length_penalty),
            skip_special_tokens=_flag("skip_special_tokens", skip_special_tokens),
        )


def _invalid(name: str, value: object, expected: str) -> InputError:
    return InputError(f"{name} must be {expected}, not {value!r}.")


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _temperature(value: Any) -> float:
    if not (_is_number(value) and 0 <= value < math.inf):
        raise _invalid("temperature", value, "a finite number, 0 or more")
    return float(value)


def _integer(name: str, value: object, minimum: int, maximum: int = _MAX_INT64) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool) and minimum <= int(value) <= maximum:
        return int(value)
    if maximum == _MAX_INT64:
        raise _invalid(name, value, f"a 64-bit integer, {minimum} or more")
    raise _invalid(name, value, f"an integer from {minimum} to {maximum}")


def _optional_integer(name: str, value: object, minimum: int, maximum: int = _MAX_INT64) -> int | None:
    if value is None:
        return None
    return _integer(name, value, minimum, maximum)


def _number_within(name: str, value: Any, low: float, high: float) -> float:
    if not (_is_number(value) and low <= value <= high):
        raise _invalid(name, value, f"a number from {low:g} to {high:g}")
    return float(value)


def _biases(given: object) -> tuple[tuple[int, float], ...]:
    """Returns `logit_bias` as pairs. In JSON the ids are text, and in a copy of other parameters they are pairs."""
    if isinstance(given, tuple) and all(isinstance(pair, tuple) and len(pair) == 2 for pair in given):
        given = dict(given)
    if not isinstance(given, Mapping | None):
        raise _invalid("logit_bias", given, "a mapping from token ids to numbers")
    biases = []
    for key, value in (given or {}).items():
        if isinstance(key, str) and key.isdecimal():
            key = int(key)
        token_id = _integer("each key of logit_bias", key, minimum=0)
        bias = _number_within("each value of logit_bias", value, -math.inf, math.inf)
        biases.append((token_id, max(-_MAX_BIAS, min(_MAX_BIAS, bias))))
    return tuple(biases)


def _flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise _invalid(name, value, "True or False")
    return value


def _as_tuple(name: str, value: object) -> tuple[Any, ...]:
    if value is None:
        return ()
    if not isinstance(value, list | tuple | set | frozenset | range):
        raise _invalid(name, value, "a list")
    return tuple(value)


# For an embedding, of which the one token is thrown away.
PROMPT_ONLY = SamplingParams(temperature=0, max_tokens=1, ignore_eos=True)
