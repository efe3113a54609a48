"""Errors in the form that OpenAI's and vLLM's clients read."""

from typing import Any

_TYPES = {
    400: "BadRequestError",
    401: "AuthenticationError",
    403: "PermissionDeniedError",
    404: "NotFoundError",
    409: "ConflictError",
    429: "RateLimitError",
    503: "ServiceUnavailableError",
}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param = status, param

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, _TYPES[400] if self.status < 500 else "InternalServerError")
        return {"error": {"message": str(self)[:500], "type": kind, "param": self.param, "code": self.status}}
