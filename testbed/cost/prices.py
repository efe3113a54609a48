"""Dollars for a GPU-hour."""

from testbed.config.groups.deployment import ANY_GPU
from testbed.config.settings import Settings
from testbed.config.tables import plain_name
from testbed.cost.gpus import Gpu, known_gpu

# Round figures of the order that clouds ask on demand. They are no quote, and results say when they are used.
ASSUMED_USD_PER_HOUR = {
    "a100_sxm_40gb": 1.3,
    "a100_sxm_80gb": 1.8,
    "b200_sxm": 5.5,
    "h100_sxm": 3.0,
    "h200_sxm": 3.8,
    "l40s": 1.1,
    "rtx_4090": 0.5,
    "rtx_pro_6000_server": 1.8,
}


def hourly_price(settings: Settings, gpu: Gpu | None, own_names: set[str]) -> tuple[float | None, bool]:
    """The price of a GPU, or of a profiled device, and whether it is assumed.

    Raises `InputError` if `--gpu-price` names a GPU that is neither known nor among `own_names`.
    """
    own = {plain_name(name): name for name in own_names}
    prices = {
        name if name == ANY_GPU else own.get(plain_name(name)) or known_gpu(name, "--gpu-price").name: price
        for name, price in (settings.gpu_price or {}).items()
    }
    price = prices.get(gpu.name if gpu else ANY_GPU, prices.get(ANY_GPU))
    if price is None and gpu and not gpu.borrows_curves:
        return ASSUMED_USD_PER_HOUR[gpu.key], True
    return price, False
