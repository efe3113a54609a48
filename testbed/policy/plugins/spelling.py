"""Finds misspelt hooks in a user's policy. An optional hook under a wrong name would silently never run."""

import dis
import inspect
from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import permutations
from types import CodeType
from typing import Any

from testbed.policy.eviction.base import RankedEviction
from testbed.policy.plugins.built_in import PROTOCOLS
from testbed.policy.schedulers.base import RankedScheduler

# How alike a name must be to a hook's, from 0 to 1. One that the class itself uses is probably a helper's.
_NEAR_IF_UNUSED = 0.75
_NEAR_IF_USED = 0.9
_MIN_STEM_LENGTH = 4
_FLAGS = ("oracle", "skips_steps", "default_chunked_prefill")
# These are read before the policy is built.
_CLASS_ONLY = ("oracle", "default_preemption", "default_chunked_prefill")


def find_mistake(kind: str, policy: type[Any]) -> str | None:
    """Describes the first hook or class attribute that is written so that it would be ignored or misread."""
    hooks = _hooks_of(kind)
    if issubclass(policy, RankedScheduler | RankedEviction):
        hooks["rank"] = policy.rank
    known = {name for other in PROTOCOLS for name in _hooks_of(other)} | {"rank"}
    classes = [owner for owner in policy.__mro__ if owner.__module__.split(".")[0] not in ("testbed", "typing")]
    instructions = [instruction for owner in classes for instruction in _instructions(owner)]
    read = {each.argval for each in instructions if each.opname in ("LOAD_ATTR", "LOAD_METHOD")}
    only_written = {each.argval for each in instructions if each.opname == "STORE_ATTR"} - read

    for owner in classes:
        for name, value in vars(owner).items():
            if name in _FLAGS and name in hooks and not isinstance(value, int | property):
                return f"`{name}` must be True or False."
            if name.startswith("_") or name in known:
                continue
            for hook, default in hooks.items():
                if hook not in vars(owner) and _is_near_miss(name, value, hook, default, name in read):
                    return _near_miss_message(name, hook)
    for name in sorted(only_written):
        if name in _CLASS_ONLY and name in hooks and not any(name in vars(owner) for owner in classes):
            return f"`self.{name}` would be ignored. Set `{name}` in the class's body."
        for hook in (*_FLAGS, *_CLASS_ONLY):
            is_public = not name.startswith("_")
            if is_public and name not in known and hook in hooks and _likeness(name, hook) >= _NEAR_IF_USED:
                return _near_miss_message(name, hook)
    return None


def _hooks_of(kind: str) -> dict[str, Any]:
    """The methods and class attributes that testbed looks for, with their defaults."""
    declared = {name: value for name, value in vars(PROTOCOLS[kind]).items() if not name.startswith("_")}
    return declared | {"oracle": False}


def _is_near_miss(name: str, value: Any, hook: str, default: Any, is_used: bool) -> bool:
    if not is_used:
        is_cut_short = len(name) >= _MIN_STEM_LENGTH and hook.startswith(name)
        return is_cut_short or _likeness(name, hook) >= _NEAR_IF_UNUSED
    if inspect.isfunction(value) and inspect.isfunction(default):
        has_same_shape = value.__code__.co_argcount == default.__code__.co_argcount
    else:
        has_same_shape = type(value) is type(default)
    return has_same_shape and _likeness(name, hook) >= _NEAR_IF_USED


def _likeness(name: str, hook: str) -> float:
    """From 0 to 1, whatever the case, the underscores and the order of the hook's words."""
    letters = name.lower().replace("_", "")
    return max(SequenceMatcher(None, letters, "".join(words)).ratio() for words in permutations(hook.split("_")))


def _near_miss_message(name: str, hook: str) -> str:
    return f"testbed would ignore `{name}`. Did you mean `{hook}`? If not, call it `_{name}`."


def _instructions(owner: type[Any]) -> Iterator[dis.Instruction]:
    """The bytecode of a class's methods and properties, and of the functions inside them."""
    members = (value.fget if isinstance(value, property) else value for value in vars(owner).values())
    functions = (getattr(member, "__wrapped__", member) for member in members)
    codes = [function.__code__ for function in functions if inspect.isfunction(function)]
    while codes:
        code = codes.pop()
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        yield from dis.get_instructions(code)
