"""Classes of traffic, each with its own share, priority, SLOs and content."""

from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from testbed.config.fields import Count, Number, Texts
from testbed.config.settings import CONTENT_SETTINGS, Settings
from testbed.config.slo import Slo, parse_slos
from testbed.errors import InputError

_LOAD_KEYS = ("workload", "max_tokens", *CONTENT_SETTINGS)


class _Terms(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, defer_build=True)

    name: str = Field(min_length=1)
    share: Number | None = Field(None, gt=0, le=1e12)
    priority: Count | None = Field(None, gt=-(1 << 62), lt=1 << 62)
    slo: Texts = ()
    adapter: str | None = None


@dataclass(frozen=True)
class Tenant:
    name: str
    # Its requests, relative to the others'. None if it was not given.
    share: float | None
    priority: int | None
    # If there are any, they hold for it in place of the study's.
    slos: tuple[Slo, ...]
    # The load settings that it gave.
    load: dict[str, Any]
    # With "" it uses the base model, and with None any adapter.
    adapter: str | None = None


def parse_tenants(settings: Settings) -> list[Tenant]:
    """Raises `InputError`."""
    tenants: list[Tenant] = []
    for given in settings.tenant:
        flag = f"--tenant {given.get('name', '')}".strip()
        try:
            terms = _Terms.model_validate(given)
            slos = parse_slos(terms.slo)
        except ValidationError as error:
            fault = error.errors()[0]
            raise InputError(
                f"{flag}: {fault['loc'][0]}: {fault['msg']}. Write it as in 'name=paid share=0.2'."
            ) from None
        except InputError as error:
            raise InputError(f"{flag}: {error}") from None
        if any(terms.name == other.name for other in tenants):
            raise InputError(f"{flag} is given twice. Keep one.")
        adapter = "" if terms.adapter == "none" else terms.adapter
        if adapter and adapter not in (settings.lora_modules or ()) and not (settings.url or settings.launch):
            raise InputError(f"{flag}: there is no adapter called {adapter}. Add it to --lora-modules.")
        load = {name: value for name, value in given.items() if name not in _Terms.model_fields}
        own = settings.overridden(load, (*_Terms.model_fields, *_LOAD_KEYS), flag)
        tenants.append(
            Tenant(terms.name, terms.share, terms.priority, slos, {name: getattr(own, name) for name in load}, adapter)
        )
    return tenants
