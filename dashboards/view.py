"""What a URL asks to see."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import parse_qsl, urlencode


@dataclass(frozen=True)
class View:
    """A page's name and the parameters of its URL."""

    page: str = ""
    params: Mapping[str, str] = field(default_factory=dict)
    # A report has no other pages to turn to, so it shows the whole of each table.
    in_report: bool = False

    @classmethod
    def from_url(cls, path: str | None, query: str | None) -> Self:
        return cls((path or "").strip("/"), dict(parse_qsl((query or "").removeprefix("?"))))

    def choice(self, name: str, options: Collection[str], default: str) -> str:
        """Returns a parameter's value if it is one of the options, and otherwise the default."""
        if self.params.get(name) in options:
            return self.params[name]
        return default

    def url_with(self, **changes: object) -> str:
        """Returns this view's URL with some parameters changed."""
        return url(self.page, **{**self.params, **changes})

    def url_prefix(self, name: str) -> str:
        """Returns this view's URL ending in `name=`, so that a value can be appended."""
        others = {key: value for key, value in self.params.items() if key != name}
        return url(self.page, **others, **{name: ""})


def url(page: str, /, **params: object) -> str:
    """Returns a page's URL. Parameters that are None are left out."""
    query = urlencode({name: value for name, value in params.items() if value is not None}, safe=",")
    if not query:
        return f"/{page}"
    return f"/{page}?{query}"
