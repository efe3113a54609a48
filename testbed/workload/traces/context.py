"""What every reader shares: the flags, the warnings so far, and the form of a message."""

from pathlib import Path
from typing import Any

from testbed.config.groups.load import MAX_REQUESTS
from testbed.config.settings import Settings, flag_name
from testbed.errors import InputError

_IDLE_BECAUSE = {
    "trace_columns": "whose fields are fixed",
    "trace_time_unit": "which has no column of times that are bare numbers",
    "trace_date_order": "which has no dates such as 03/04/2025",
    "trace_block_size": "which has no hash ids",
    "tokenizer": "which gives counts of tokens and no text to count",
}


class ReadContext:
    def __init__(self, path: Path, settings: Settings, flag: str = "--trace", items: str = "requests") -> None:
        """Messages name the file by `flag`, and call its rows `items`."""
        self.path = path
        self.flag = flag
        self.items = items
        self.settings = settings
        # The tokens that a hash id covers where nothing else says. Without it, the counts of ids decide.
        self.default_block_size: int | None = None
        self.warnings: list[str] = []
        self._used: set[str] = set()

    def use(self, setting: str) -> Any:
        """Its value. A reader asks only once the setting bears on the file, so that an idle one can be refused."""
        self._used.add(setting)
        return getattr(self.settings, setting)

    def ignores(self, role: str) -> bool:
        """Whether --trace-columns does without the role's column."""
        mapping = self.settings.trace_columns or {}
        return any(key.lower() == role and str(name).lower() == "none" for key, name in mapping.items())

    def refuse_idle_flags(self, format_name: str) -> None:
        for setting, reason in _IDLE_BECAUSE.items():
            if getattr(self.settings, setting) and setting not in self._used:
                raise InputError(
                    f"{flag_name(setting)} does nothing for {self.path} ({format_name}), {reason}. Leave it out."
                )

    def error(self, cause: str, place: str = "") -> InputError:
        return InputError(f"{self.path}, {place}: {cause}." if place else f"{self.flag} {self.path}: {cause}.".lstrip())

    def check_count(self, count: int, things: str = "") -> None:
        if count > MAX_REQUESTS:
            things = things or self.items
            raise self.error(f"it has over {MAX_REQUESTS:,} {things}, which is the limit. Cut it to the part you need")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
