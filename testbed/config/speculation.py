"""`--speculative-config`. The real engine takes vLLM's keys, and the simulator takes how drafts fare."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from testbed.config.fields import Count, Number, PathText
from testbed.config.settings import Settings
from testbed.errors import InputError, choices_hint

SIMULATOR_KEYS = ("acceptance_rate", "measured", "draft_cost")
_OF_NGRAM = ("prompt_lookup_min", "prompt_lookup_max")
_LOOKUP = 5


class Speculation(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    num_speculative_tokens: Count = Field(ge=1, le=64)
    method: Literal["ngram", "draft_model", "eagle", "medusa"] | None = None
    model: PathText | None = None
    prompt_lookup_min: Count | None = Field(None, ge=1, le=64)
    prompt_lookup_max: Count | None = Field(None, ge=1, le=64)
    # The chance that a draft is accepted if all before it were.
    acceptance_rate: Number | None = Field(None, ge=0, le=1)
    # A run of the real engine, to take the chances from.
    measured: PathText | None = None
    # The time to draft one token, as a share of a plain decode step of the same requests.
    draft_cost: Number | None = Field(None, ge=0, le=100)

    @classmethod
    def of(cls, settings: Settings) -> Self | None:
        """Raises `InputError`."""
        if settings.speculative_config is None:
            return None
        try:
            return cls.model_validate(settings.speculative_config)
        except ValidationError as error:
            fault = error.errors()[0]
            key = str(fault["loc"][0])
            if fault["type"] == "extra_forbidden":
                raise refusal(f"{key} is not supported. {choices_hint(key, cls.model_fields)}") from None
            given = "" if fault["type"] == "missing" else f" {str(fault['input'])[:60]}"
            raise refusal(f"{key}{given}: {fault['msg']}.") from None

    @classmethod
    def simulated(cls, settings: Settings) -> Self | None:
        """Raises `InputError`."""
        if own := cls.of(settings):
            if (own.acceptance_rate is None) == (own.measured is None):
                raise refusal("the simulator sees no tokens, so give either acceptance_rate or measured=RUN.")
            own._refuse(("model", *_OF_NGRAM), "the simulator, which sees no tokens")
        return own

    @classmethod
    def real(cls, settings: Settings) -> Self | None:
        """With the defaults filled in. Raises `InputError`."""
        if not (own := cls.of(settings)):
            return None
        own._refuse(SIMULATOR_KEYS, "the real engine, which finds that out")
        if own.method == "ngram":
            own._refuse(("model",), "the method ngram")
            longest = own.prompt_lookup_max or own.prompt_lookup_min or _LOOKUP
            if (shortest := own.prompt_lookup_min or longest) > longest:
                raise refusal("prompt_lookup_min is above prompt_lookup_max. Lower it.")
            return own.model_copy(update={"prompt_lookup_min": shortest, "prompt_lookup_max": longest})
        if not own.model:
            raise refusal("give a model to draft with, or method=ngram.")
        own._refuse(_OF_NGRAM, "any method but ngram")
        return own

    def _refuse(self, keys: tuple[str, ...], user: str) -> None:
        for key in keys:
            if getattr(self, key) is not None:
                raise refusal(f"{key} does not apply to {user}. Leave it out.")


def refusal(reason: str) -> InputError:
    return InputError(f"--speculative-config: {reason}")
