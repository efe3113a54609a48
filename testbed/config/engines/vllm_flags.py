"""How `vllm serve` spells the settings that it names or counts differently from testbed."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from testbed.config.adapters import rank_of
from testbed.config.files import read_mapping
from testbed.config.settings import Settings, flag_name
from testbed.config.speculation import SIMULATOR_KEYS

# The preemption policy that goes with each of vLLM's schedulers.
SCHEDULERS = {"fcfs": "latest", "priority": "lowest-priority"}
_FLAGS = {"scheduler": "--scheduling-policy", "num_blocks": "--num-gpu-blocks-override"}
SHORT_FLAGS = {"-tp": "--tensor-parallel-size", "-pp": "--pipeline-parallel-size", "-q": "--quantization"}
# The values of `--max-lora-rank`.
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


def vllm_flag(name: str) -> str:
    return _FLAGS.get(name, flag_name(name))


def switch(name: str, is_on: bool) -> str:
    return flag_name(name if is_on else f"no_{name}")


def num_gpu_blocks(num_blocks: int) -> int:
    """Returns vLLM's count for that many usable blocks. It keeps one for itself."""
    return num_blocks + 1


def max_num_seqs(seqs: int, budget: int | None) -> int:
    """vLLM refuses more sequences than the token budget, which could never all run."""
    return min(seqs, budget or seqs)


def long_prefill_token_threshold(threshold: int, max_model_len: int | None) -> int:
    """vLLM refuses a threshold above the longest request, which would never bind."""
    return 0 if max_model_len and threshold > max_model_len else threshold


def speculative_config(given: Mapping[str, Any]) -> str | None:
    """Returns the JSON for vLLM, or None if `given` does not say where drafts come from."""
    config = {key: value for key, value in given.items() if key not in SIMULATOR_KEYS and value is not None}
    if config.get("method") != "ngram" and "model" not in config:
        return None
    for key in config.keys() - {"method", "model"}:
        config[key] = int(config[key])
    return json.dumps(config)


def lora_modules(settings: Settings) -> list[str]:
    """Returns a NAME=PATH word for each adapter that exists. One that is only a rank is made up."""
    modules = settings.lora_modules or {}
    return [f"{name}={absolute(place)}" for name, place in modules.items() if rank_of(place) is None]


def max_lora_rank(settings: Settings) -> int | None:
    """Returns the least value that vLLM takes and that holds every adapter, or None if none is known."""
    ranks = [_lora_rank(place) or settings.max_lora_rank for place in (settings.lora_modules or {}).values()]
    if None in ranks:
        return None
    largest = max(filter(None, ranks), default=0)
    return next((rank for rank in _LORA_RANKS if rank >= largest), None)


def absolute(place: str) -> str:
    """Returns a path that holds from any folder. A hub id stays as it is."""
    return str(Path(place).absolute()) if Path(place).exists() else place


def _lora_rank(place: str) -> int | None:
    path = Path(place, "adapter_config.json")
    if not path.is_file():
        return rank_of(place)
    config = read_mapping(path, "--lora-modules")
    pattern = config.get("rank_pattern")
    ranks = [config.get("r"), *(pattern.values() if isinstance(pattern, dict) else ())]
    return max((rank for rank in ranks if isinstance(rank, int)), default=None)
