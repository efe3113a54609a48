"""The command of `tune --launch`. A word may hold `{port}`, or the name of a setting in braces. No shell runs it."""

import json
import re
import shlex
from collections.abc import Collection, Iterable

from testbed.config.settings import Settings, definitions, flag_name
from testbed.errors import InputError, choices_hint

_PLACE = re.compile(r"\{([a-z][a-z_-]*)\}")
_VLLM_FLAGS = {"scheduler": "--scheduling-policy"}
# What a command can be told.
PASSED = tuple(
    name
    for name, _, flag in definitions("serve")
    if flag.group in ("Deployment", "Engine", "Policy")
    and "tune" in flag.commands
    and name not in ("model", "preset", "policy_param", "replicas", "router", "router_delay")
)


def places(command: str) -> set[str]:
    """The names in braces. Raises `InputError`."""
    names = {name.replace("-", "_") for name in _PLACE.findall(command)}
    for name in sorted(names - {"port", *PASSED}):
        raise InputError(f"--launch: {{{name}}} is not a setting. {choices_hint(name, ('port', *PASSED))}")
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
    if not words:
        raise InputError("--launch needs a command, as in 'vllm serve MODEL'.")
    if "port" in own and has_url:
        raise InputError("--launch has {port}, and --url names a port too. Leave one out.")
    if "port" not in own and not has_url:
        if "--port" in flags:
            raise InputError("--launch names a port. Write {port} in its place, or say where it listens with --url.")
        words += ["--host", "127.0.0.1"] * ("--host" not in flags) + ["--port", "{port}"]
    usual = () if own - {"port"} else [name for name in usual if flag_name(name) not in flags]
    for name in dict.fromkeys((*usual, *named)):
        if name in PASSED and name not in own:
            if (flag := _VLLM_FLAGS.get(name, flag_name(name))) in flags:
                raise InputError(f"{flag} is given twice, once in --launch. Keep one.")
            words += [flag] * (not _is_switch(name)) + [f"{{{name}}}"]
    return shlex.join(words)


def filled(settings: Settings, port: int) -> list[str]:
    """A setting that is left open takes its flag with it, so that the server uses its own default."""
    values = {name: getattr(settings, name) for name in PASSED} | {"port": port}
    values |= {name: flag_name(name if own else f"no_{name}") for name, own in values.items() if isinstance(own, bool)}
    if settings.lora_modules:
        values["lora_modules"] = " ".join(f"{name}={path}" for name, path in settings.lora_modules.items())
    values |= {name: json.dumps(own) for name, own in values.items() if isinstance(own, dict)}
    words: list[str] = []
    for word in shlex.split(settings.launch or ""):
        names = places(word)
        if all(values[name] is not None for name in names):
            words.append(_PLACE.sub(lambda place: str(values[place[1].replace("-", "_")]), word))
        elif not word.startswith("-") and words and words[-1].startswith("-") and not any(map(_is_switch, names)):
            words.pop()
    return words


def without_keys(command: str, settings: Settings) -> str:
    """For storing."""
    command = re.sub(
        r"""((?:key|token|secret|password)[= ]+)('[^']*'|"[^"]*"|\S+)""", r"\1KEY", command, flags=re.IGNORECASE
    )
    return re.sub(rf"(?<![\w-]){re.escape(settings.key)}(?![\w-])", "KEY", command) if settings.key else command


def _is_switch(name: str) -> bool:
    return name != "port" and Settings.model_fields[name].annotation in (bool, bool | None)
