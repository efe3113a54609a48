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
    """An error with its HTTP status, and the field of the request that caused it."""

    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param

    def body(self) -> dict[str, Any]:
        default_type = _TYPES[400] if self.status < 500 else "InternalServerError"
        error_type = _TYPES.get(self.status, default_type)
        return {"error": {"message": str(self)[:500], "type": error_type, "param": self.param, "code": self.status}}
