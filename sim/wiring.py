"""How long a prompt's KV takes on each link between prefill and decode replicas."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from testbed.config.settings import Settings
from testbed.cost.pricing import Pricing
from testbed.errors import InputError

# From a number of tokens to the time that their KV takes on one link.
TransferTime = Callable[[int], int]


@dataclass(frozen=True)
class Wiring:
    """Either a link for each replica, made of its GPUs' own, or one that all share. With none, KV takes no time."""

    prefill_ns: TransferTime | None = None
    decode_ns: TransferTime | None = None
    shared_ns: TransferTime | None = None
    # How many pieces can be sent as they are computed: 1, or the layers.
    pieces: int = 1

    @property
    def takes_time(self) -> bool:
        return bool(self.prefill_ns or self.decode_ns or self.shared_ns)


class Side(NamedTuple):
    settings: Settings
    pricing: Pricing


def wiring_of(settings: Settings, prefill: Side, decode: Side) -> Wiring:
    """Raises `InputError`."""
    pieces = 1
    if settings.kv_transfer == "layered":
        if not prefill.pricing.deployment:
            raise InputError("--kv-transfer layered needs the model's layers, which a device profile does not hold.")
        pieces = prefill.pricing.deployment.model.num_layers
    if shared_gb_s := settings.kv_link_gb_s:
        return Wiring(shared_ns=lambda tokens: round(prefill.pricing.kv_bytes(tokens) / shared_gb_s), pieces=pieces)
    return Wiring(_over_gpu_links(prefill, decode.pricing), _over_gpu_links(decode, decode.pricing), pieces=pieces)


def _over_gpu_links(side: Side, decoder: Pricing) -> TransferTime | None:
    """A side's GPUs each carry an equal share of what the decode replica's GPUs read."""
    settings = side.settings
    # Under `--step-time`, only a bandwidth that was given takes time.
    if settings.step_time and not settings.changed("network_gb_s"):
        return None
    bytes_per_ns = settings.network_gb_s * settings.devices_per_replica
    copies = _copies(decoder)
    return lambda tokens: round(copies * decoder.kv_bytes(tokens) / bytes_per_ns)


def _copies(pricing: Pricing) -> float:
    """How many of a replica's GPUs hold each KV head. A latent cache is whole on every tensor-parallel rank."""
    deployment = pricing.deployment
    if not deployment:
        return 1
    return deployment.kv_copies
