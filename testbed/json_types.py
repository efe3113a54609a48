"""The type of JSON that has no fixed keys, such as a request's body or a user's settings."""

from typing import Any

# An object whose keys are known is a `TypedDict` instead, so that mypy checks them.
Json = dict[str, Any]
