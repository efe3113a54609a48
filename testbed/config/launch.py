"""The command of `tune --launch`. A word may hold `{port}`, or the name of a setting in braces. No shell runs it."""

import json
import re
import shlex
from collections.abc import Collection, Iterable, Sequence
from itertools import pairwise
from pathlib import PurePath
from typing import Any

from testbed.config.engines import vllm_flags
from testbed.config.engines.vllm import Vllm
from testbed.config.settings import Settings, definitions, flag_name
from testbed.config.speculation import Speculation
from testbed.errors import InputError, choices_hint

_PLACE = re.compile(r"\{([a-z][a-z_-]*)\}")
# What a command can be told.
LAUNCHABLE_SETTINGS = tuple(
    name
    for name, _, flag in definitions("serve")
    if flag.group in ("Deployment", "Engine", "Policy") and "tune" in flag.commands and flag.launchable
)
# Those of them that `testbed serve` has and vLLM lacks.
_NOT_IN_VLLM = (
    *("gpu", "device", "gpus_per_node", "network_gb_s"),
    *("preemption", "chunking", "eviction", "preemption_mode", "swap_space"),
)


def places(command: str) -> set[str]:
    """The names in braces. Raises `InputError`."""
    names = {name.replace("-", "_") for name in _PLACE.findall(command)}
    for name in sorted(names - {"port", *LAUNCHABLE_SETTINGS}):
        raise InputError(f"--launch: {{{name}}} is not a setting. {choices_hint(name, ('port', *LAUNCHABLE_SETTINGS))}")
    return names


def completed(command: str, named: Iterable[str], usual: Collection[str], has_url: bool) -> str:
    """With a flag for each `named` setting that has no place in it, and for the `usual` ones if no setting has.

    Raises `InputError`.
    """
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise InputError(f"--launch: {error}.") from None
    own, flags = places(command), {word.partition("=")[0].replace("_", "-") for word in words}
    flags |= {vllm_flags.SHORT_FLAGS.get(flag, flag) for flag in flags}
    if not words:
        raise InputError("--launch needs a command, as in 'vllm serve MODEL'.")
    if "port" in own and has_url:
        raise InputError("--launch has {port}, and --url names a port too. Leave one out.")
    if "port" not in own and not has_url:
        if "--port" in flags:
            raise InputError("--launch names a port. Write {port} in its place, or say where it listens with --url.")
        words += ["--host", "127.0.0.1"] * ("--host" not in flags) + ["--port", "{port}"]
    usual = () if own - {"port"} else [name for name in usual if flag_name(name) not in flags]
    is_testbed = _is_testbed(words)
    for name in dict.fromkeys((*usual, *named)):
        # For any other server, --engine-version only says which values it takes.
        if name not in LAUNCHABLE_SETTINGS or name in own or (name == "engine_version" and not is_testbed):
            continue
        if name in _NOT_IN_VLLM and not is_testbed:
            raise InputError(f"vLLM has no {flag_name(name)}. Leave it out, or write {{{name}}} in --launch.")
        flag = vllm_flags.vllm_flag(name)
        if flag in flags:
            raise InputError(f"{flag} is given twice, once in --launch. Keep one.")
        words += [f"{{{name}}}"] if _is_switch(name) else [flag, f"{{{name}}}"]
    return shlex.join(words)


def filled(settings: Settings, port: int) -> list[str]:
    """Returns the command's words with the settings' values. Raises `InputError` for a value that vLLM refuses.

    A setting that is left open takes its flag with it, so that the server uses its own default.
    """
    template = shlex.split(settings.launch or "")
    values = {name: _text(name, getattr(settings, name)) for name in LAUNCHABLE_SETTINGS} | {"port": str(port)}
    words: list[str] = []
    for word in template:
        names = places(word)
        name = word.strip("{}").replace("-", "_")
        follows_vllm_flag = names == {name} and words[-1:] == [vllm_flags.vllm_flag(name)]
        if any(values[each] is None for each in names):
            if not word.startswith("-") and words and words[-1].startswith("-") and not any(map(_is_switch, names)):
                words.pop()
        elif follows_vllm_flag and name == "num_blocks":
            words.append(str(vllm_flags.num_gpu_blocks(settings.num_blocks or 0)))
        elif follows_vllm_flag and name in _TRANSLATED and not _is_testbed(template):
            words[-1:] = _TRANSLATED[name](settings, template)
        else:
            words.append(_PLACE.sub(lambda place: str(values[place[1].replace("-", "_")]), word))
    return words


def _text(name: str, value: Any) -> str | None:
    if isinstance(value, bool):
        return vllm_flags.switch(name, value)
    if name == "lora_modules" and value:
        return " ".join(f"{adapter}={path}" for adapter, path in value.items())
    if isinstance(value, dict):
        return json.dumps(value)
    return None if value is None else str(value)


def _is_testbed(words: Sequence[str]) -> bool:
    """Says whether the command is `testbed serve`, which takes every setting as it is."""
    return any(PurePath(program).name == "testbed" and verb == "serve" for program, verb in pairwise(words))


def _max_num_seqs(settings: Settings, template: Sequence[str]) -> list[str]:
    return ["--max-num-seqs", str(vllm_flags.max_num_seqs(settings.max_num_seqs or 1, settings.max_num_batched_tokens))]


def _long_prefill_token_threshold(settings: Settings, template: Sequence[str]) -> list[str]:
    threshold = vllm_flags.long_prefill_token_threshold(
        settings.long_prefill_token_threshold or 0, settings.max_model_len
    )
    return ["--long-prefill-token-threshold", str(threshold)]


def _quantization(settings: Settings, template: Sequence[str]) -> list[str]:
    if settings.quantization == "none":
        return []
    # Every release takes plain fp8, and so does SGLang.
    values = Vllm.of(settings).load_time_quantizations | {"fp8": "fp8"}
    if settings.quantization not in values:
        raise InputError(
            f"vLLM has no --quantization {settings.quantization}. Name a checkpoint in that format in --launch."
        )
    return ["--quantization", values[settings.quantization]]


def _scheduler(settings: Settings, template: Sequence[str]) -> list[str]:
    if settings.scheduler not in vllm_flags.SCHEDULERS:
        raise InputError(f"vLLM has no --scheduler {settings.scheduler}. It has {' and '.join(vllm_flags.SCHEDULERS)}.")
    return ["--scheduling-policy", str(settings.scheduler)]


def _speculative_config(settings: Settings, template: Sequence[str]) -> list[str]:
    Speculation.real(settings)
    return ["--speculative-config", str(vllm_flags.speculative_config(settings.speculative_config or {}))]


def _lora_modules(settings: Settings, template: Sequence[str]) -> list[str]:
    modules = vllm_flags.lora_modules(settings)
    if len(modules) < len(settings.lora_modules or ()):
        raise InputError("vLLM cannot make up an adapter. Give --lora-modules NAME=PATH.")
    words = ["--lora-modules", *modules]
    if "--enable-lora" not in template and not settings.enable_lora:
        words.append("--enable-lora")
    rank = vllm_flags.max_lora_rank(settings)
    if rank and not any(word.startswith("--max-lora-rank") for word in template):
        words += ["--max-lora-rank", str(rank)]
    return words


# For each setting whose value vLLM takes in another form: its flag and value, given the command's words.
_TRANSLATED = {
    "max_num_seqs": _max_num_seqs,
    "long_prefill_token_threshold": _long_prefill_token_threshold,
    "quantization": _quantization,
    "scheduler": _scheduler,
    "speculative_config": _speculative_config,
    "lora_modules": _lora_modules,
}


def without_keys(command: str, settings: Settings) -> str:
    """For storing."""
    command = re.sub(
        r"""((?:key|token|secret|password)[= ]+)('[^']*'|"[^"]*"|\S+)""", r"\1KEY", command, flags=re.IGNORECASE
    )
    return re.sub(rf"(?<![\w-]){re.escape(settings.key)}(?![\w-])", "KEY", command) if settings.key else command


def _is_switch(name: str) -> bool:
    return name != "port" and Settings.model_fields[name].annotation in (bool, bool | None)
