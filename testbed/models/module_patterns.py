"""Matches modules against the lists of a quantisation config, such as `ignore` and `targets`."""

import fnmatch
import re
from typing import Any, Literal

from testbed.models.config_reader import ConfigError
from testbed.models.module_names import Module

# What a plain entry matches: a module's whole name, whole components of it (as a parent module's name), or any part.
MatchMode = Literal["name", "components", "substring"]


class ModulePatterns:
    """A list of module names, globs and `re:` patterns."""

    def __init__(self, key: str, entries: Any, mode: MatchMode) -> None:
        """Takes the config's `entries` under `key`. Raises `ConfigError`."""
        if not isinstance(entries, list) or not all(isinstance(entry, str) for entry in entries):
            raise ConfigError(f"{key} in its quantisation config must be a list of module names")
        self._mode = mode
        self._names: set[str] = set()
        self._patterns: list[re.Pattern[str]] = []
        for entry in filter(None, entries):
            if entry.startswith("re:"):
                self._patterns.append(compile_pattern(key, entry.removeprefix("re:")))
            elif any(wildcard in entry for wildcard in "*?["):
                # A glob for a parent module covers the modules inside it.
                self._patterns += [re.compile(fnmatch.translate(glob)) for glob in (entry, f"{entry}.*")]
            else:
                self._names.add(entry)

    def match(self, module: Module) -> bool:
        """Says whether any entry refers to the module, by its name in the checkpoint or by vLLM's."""
        for name in (module.name, module.fused_name):
            if name in self._names or any(pattern.match(name) for pattern in self._patterns):
                return True
        if self._mode == "name":
            return False
        # vLLM asks about routed experts by their container's name, so "gate" does not take in their gate_proj.
        if module.role == "experts":
            return self._matches_part_of(module.fused_name)
        return self._matches_part_of(module.name) or self._matches_part_of(module.fused_name)

    def _matches_part_of(self, name: str) -> bool:
        if self._mode == "components":
            return any(f".{entry}." in f".{name}." for entry in self._names)
        return any(entry in name for entry in self._names)


def compile_pattern(key: str, pattern: str) -> re.Pattern[str]:
    """Compiles a regular expression from the config's `key`. Raises `ConfigError`."""
    try:
        return re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        raise ConfigError(f"{key} in its quantisation config has the bad pattern {pattern!r:.60} ({error})") from None
