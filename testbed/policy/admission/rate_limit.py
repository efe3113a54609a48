"""`--rate-limit`."""

from typing import Self

from testbed.config.settings import Settings
from testbed.config.units import NS_PER_S
from testbed.policy.request import Request

_ROUNDING_SLACK = 1e-9


class RateLimit:
    """A token bucket of requests or of prompt tokens, which starts full.

    A request larger than the bucket passes when the bucket is full, and leaves a debt.
    """

    def __init__(self, rate_per_s: float, burst: float, counts_tokens: bool) -> None:
        self._rate_per_s = rate_per_s
        self._burst = burst
        self._counts_tokens = counts_tokens
        self._level = burst
        self._updated_ns = 0

    @classmethod
    def of(cls, settings: Settings) -> Self | None:
        """Returns the limit that the settings ask for, if any."""
        if not settings.rate_limit:
            return None
        burst = settings.rate_limit_burst or max(1, settings.rate_limit)
        return cls(settings.rate_limit, burst, counts_tokens=settings.rate_limit_unit == "tokens")

    def admit(self, request: Request, now_ns: int) -> bool:
        """Pays for a request from the bucket. Returns False, and takes nothing, if it holds too little."""
        price = request.prompt_tokens if self._counts_tokens else 1
        refill = (now_ns - self._updated_ns) * self._rate_per_s / NS_PER_S
        level = min(self._burst, self._level + refill)
        if level + _ROUNDING_SLACK < min(price, self._burst):
            return False
        self._level = level - price
        self._updated_ns = now_ns
        return True
