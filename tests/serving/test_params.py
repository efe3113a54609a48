import math
from dataclasses import asdict, replace

import numpy as np
import pytest

from testbed.errors import InputError
from testbed.serving.params import SamplingParams

BAD_VALUES = {
    "temperature": [-0.1, math.nan, math.inf, "1", True, None],
    "top_p": [0, 1.1, math.nan, "0.9"],
    "top_k": [-2, 1.5, True],
    "seed": [1.0, "1", 2**64],
    "max_tokens": [0, 2.5, math.nan, "16"],
    "stop": ["", ["a", ""], [1], 5, b"a"],
    "stop_token_ids": [5, "5", [-1], [1.0]],
    "ignore_eos": ["yes", 1],
    "skip_special_tokens": [None],
    "include_stop_str_in_output": [0],
    "n": [0, 10**6, True],
    "min_p": [-0.1, 1.1, math.nan],
    "presence_penalty": [2.1, "1"],
    "frequency_penalty": [-2.1],
    "repetition_penalty": [0, math.inf],
    "logit_bias": [[1], {"a": 1}, {-1: 1}, {1: math.nan}],
    "min_tokens": [-1, 17],
    "logprobs": [-1, 21, True],
}


def test_the_defaults_are_vllms():
    assert asdict(SamplingParams()) == {
        "temperature": 1.0,
        "top_p": 1.0,
        "top_k": 0,
        "seed": None,
        "max_tokens": 16,
        "stop": (),
        "stop_token_ids": (),
        "ignore_eos": False,
        "skip_special_tokens": True,
        "include_stop_str_in_output": False,
        "n": 1,
        **dict.fromkeys(("min_p", "presence_penalty", "frequency_penalty", "min_tokens"), 0),
        "repetition_penalty": 1.0,
        "logit_bias": (),
        "logprobs": None,
        "structured_outputs": None,
    }


def test_equivalent_spellings_are_equal():
    loose = SamplingParams(temperature=0, stop="end", stop_token_ids=[np.int64(3)], seed=-1, max_tokens=None)
    assert loose == SamplingParams(temperature=0.0, stop=["end"], stop_token_ids=(3,), max_tokens=None)
    assert (loose.stop, loose.max_tokens) == (("end",), None)


@pytest.mark.parametrize(("name", "value"), [(name, v) for name, values in BAD_VALUES.items() for v in values])
def test_a_bad_value_is_refused_by_name(name, value):
    with pytest.raises(InputError, match=rf"\b{name} must be"):
        SamplingParams(**{name: value})


def test_a_changed_copy_is_checked_too():
    assert replace(SamplingParams(stop="a"), seed=4) == SamplingParams(stop="a", seed=4)
    with pytest.raises(InputError, match="top_p"):
        replace(SamplingParams(), top_p=2)


@pytest.mark.parametrize("name", ["prompt_logprobs", "bad_words", "use_beam_search"])
def test_a_vllm_field_that_we_lack_is_refused_by_name(name):
    with pytest.raises(InputError, match=f"{name} is not supported"):
        SamplingParams(**{name: 1})


def test_a_misspelt_field_gets_a_suggestion():
    with pytest.raises(InputError, match="Did you mean max_tokens"):
        SamplingParams(max_new_tokens=5)
