"""`--speculative-config`, as the simulator takes it."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from testbed.config.fields import Count, Number
from testbed.config.settings import Settings
from testbed.errors import InputError

_DRAFT_COST = 0.1


class Speculation(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    num_speculative_tokens: Count = Field(ge=1, le=64)
    # The chance that a draft is accepted if all before it were.
    acceptance_rate: Number = Field(ge=0, le=1)
    # The time to draft one token, as a share of a plain decode step of the same requests.
    draft_cost: Number | None = Field(None, ge=0, le=100)
    method: Literal["ngram", "draft_model", "eagle", "medusa"] | None = None

    @classmethod
    def of(cls, settings: Settings) -> "Speculation | None":
        """Raises `InputError`."""
        if settings.speculative_config is None:
            return None
        try:
            speculation = cls.model_validate(settings.speculative_config)
        except ValidationError as error:
            fault = error.errors()[0]
            raise InputError(
                f"--speculative-config: {fault['loc'][0]}: {fault['msg']}. The simulator sees no tokens, so it takes "
                "num_speculative_tokens, acceptance_rate, and optionally draft_cost and method."
            ) from None
        if speculation.draft_cost is not None:
            return speculation
        free = speculation.method == "ngram" or settings.step_time
        return speculation.model_copy(update={"draft_cost": 0.0 if free else _DRAFT_COST})
