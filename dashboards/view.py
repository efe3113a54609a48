"""What a URL asks to see."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import parse_qsl, urlencode


@dataclass(frozen=True)
class View:
    page: str = ""
    params: Mapping[str, str] = field(default_factory=dict)
    # A report has no other pages to turn to, so it shows the whole of each table.
    in_report: bool = False

    @classmethod
    def of(cls, path: str | None, query: str | None) -> Self:
        return cls((path or "").strip("/"), dict(parse_qsl((query or "").removeprefix("?"))))

    def choice(self, name: str, options: Collection[str], default: str) -> str:
        return self.params[name] if self.params.get(name) in options else default

    def replace(self, **changes: object) -> str:
        return url(self.page, **{**self.params, **changes})

    def awaiting(self, name: str) -> str:
        """A URL that lacks only the value of one parameter, at its end."""
        return url(self.page, **{key: value for key, value in self.params.items() if key != name}, **{name: ""})


def url(page: str, /, **params: object) -> str:
    query = urlencode({name: value for name, value in params.items() if value is not None}, safe=",")
    return f"/{page}?{query}" if query else f"/{page}"
