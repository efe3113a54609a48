"""How one request is sampled and when it stops."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any

from testbed.errors import InputError, choices_hint

_GREEDY_BELOW_TEMPERATURE = 1e-5

_VLLM_FIELDS_WE_LACK = frozenset(
    {
        "allowed_token_ids",
        "bad_words",
        "best_of",
        "detokenize",
        "extra_args",
        "frequency_penalty",
        "guided_decoding",
        "logit_bias",
        "logits_processors",
        "logprobs",
        "min_p",
        "min_tokens",
        "output_kind",
        "presence_penalty",
        "prompt_logprobs",
        "repetition_penalty",
        "spaces_between_special_tokens",
        "structured_outputs",
        "truncate_prompt_tokens",
        "use_beam_search",
    }
)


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

    def __init__(
        self,
        *,
        temperature: float = 1.0,
        top_p: float = 1.0,
        top_k: int = 0,
        seed: int | None = None,
        max_tokens: int | None = 16,
        stop: str | Sequence[str] | None = None,
        stop_token_ids: Sequence[int] | None = None,
        ignore_eos: bool = False,
        skip_special_tokens: bool = True,
        include_stop_str_in_output: bool = False,
        n: int = 1,
        **unsupported: object,
    ) -> None:
        for name in unsupported:
            if name in _VLLM_FIELDS_WE_LACK:
                raise InputError(f"The sampling parameter {name} is not supported. Leave it out.")
            known = (field.name for field in fields(self))
            raise InputError(f"{name} is not a sampling parameter. {choices_hint(name, known)}")

        if not (_is_number(temperature) and 0 <= temperature < math.inf):
            raise _refusal("temperature", temperature, "a finite number, 0 or more")
        if not (_is_number(top_p) and 0 < top_p <= 1):
            raise _refusal("top_p", top_p, "a number above 0 and at most 1")
        if _integer("n", n, minimum=1) != 1:
            raise _refusal("n", n, "1 (for more samples, send the prompt several times)")
        stops = _items("stop", [stop] if isinstance(stop, str) else stop)
        if not all(isinstance(text, str) and text for text in stops):
            raise _refusal("stop", stop, "a string that is not empty, or a list of them")
        seed = None if seed is None else _integer("seed", seed, minimum=-(2**63))

        # The class is frozen, so that requests can share one instance.
        vars(self).update(
            temperature=float(temperature),
            top_p=float(top_p),
            top_k=_integer("top_k", top_k, minimum=-1),
            seed=None if seed == -1 else seed,
            max_tokens=None if max_tokens is None else _integer("max_tokens", max_tokens, minimum=1),
            stop=stops,
            stop_token_ids=tuple(
                _integer("each of stop_token_ids", token_id, minimum=0)
                for token_id in _items("stop_token_ids", stop_token_ids)
            ),
            ignore_eos=_flag("ignore_eos", ignore_eos),
            skip_special_tokens=_flag("skip_special_tokens", skip_special_tokens),
            include_stop_str_in_output=_flag("include_stop_str_in_output", include_stop_str_in_output),
            n=1,
        )

    @property
    def is_greedy(self) -> bool:
        """True also for temperatures so near 0 that dividing by them could overflow."""
        return self.temperature < _GREEDY_BELOW_TEMPERATURE


def _refusal(name: str, value: object, expected: str) -> InputError:
    return InputError(f"{name} must be {expected}, not {value!r}.")


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _integer(name: str, value: object, minimum: int) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or not minimum <= int(value) < 2**63:
        raise _refusal(name, value, f"a 64-bit integer, {minimum} or more")
    return int(value)


def _flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise _refusal(name, value, "True or False")
    return value


def _items(name: str, value: object) -> tuple[Any, ...]:
    if value is None:
        return ()
    if not isinstance(value, list | tuple | set | frozenset | range):
        raise _refusal(name, value, "a list")
    return tuple(value)
