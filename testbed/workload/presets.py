"""Typical shapes of traffic. They are starting points in round numbers, and not measurements."""

from collections.abc import Mapping
from typing import Any

_SUMMARISATION = {"input_len": "3000-7000", "output_len": "150-500", "shared_prefix_len": 64}
PRESETS: Mapping[str, Mapping[str, Any]] = {
    "chat": {
        "input_len": "lognormal:500:0.6:3000",
        "output_len": "lognormal:250:0.8:1500",
        "shared_prefix_len": 128,
        "turns": "1-7",
        "turn_len": "lognormal:60:1:600",
        "think_time": "5s-25s",
    },
    "rag": {"input_len": "2000-6000", "output_len": "lognormal:200:0.6:1000", "shared_prefix_len": 320},
    "code": {"input_len": "lognormal:2000:1:7500", "output_len": "lognormal:30:1.5:500"},
    "summarisation": _SUMMARISATION,
    "summarization": _SUMMARISATION,
    "agents": {
        "input_len": "2200-3000",
        "output_len": "lognormal:100:0.8:500",
        "shared_prefix_len": 2048,
        "num_prefixes": 4,
        "turns": "3-12",
        "turn_len": "lognormal:250:1:1500",
        "think_time": "500ms-3s",
    },
}
