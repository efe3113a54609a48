"""The kinds of replica worth considering: GPU, parallel sizes and weight format."""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

from testbed.config.grid import SettingsGrid
from testbed.config.settings import Settings, definitions, flag_name, parse_settings, settings_where
from testbed.cost.formats import checkpoint_format
from testbed.cost.gpus import GPUS, find_gpu
from testbed.cost.pricing import with_profile_defaults
from testbed.errors import InputError
from testbed.models.spec import find_model
from testbed.policy.plugins.registry import PolicySpecs
from testbed.studies.backends.simulated import SimBackend

Values = dict[str, Any]
TP, PP = "tensor_parallel_size", "pipeline_parallel_size"
_MAX_GPUS = 64
MAX_LAYOUTS = 1000
# Layouts go up to this many times the fewest GPUs that hold the model, and pipelines to twice.
_MAX_TIMES = 8
_VARIABLE = [
    name for name, _, flag in definitions("plan") if flag.group in ("Deployment", "Engine", "Policy", "KV tier")
]
_SET_BY_PLANNER = settings_where(lambda flag: flag.set_by_planner)
# These describe only the disaggregated fleets.
LINK = settings_where(lambda flag: flag.is_kv_link)


def first_settings(values: Mapping[str, Any]) -> Settings:
    """With the first value of every list. Raises `InputError`."""
    grid = SettingsGrid("plan", values, PolicySpecs)
    axes = grid.axes
    for name, _ in axes:
        if name not in _VARIABLE or name == "model":
            raise InputError(f"{flag_name(name)} takes one value in a plan: it is part of the question.")
    for name in _SET_BY_PLANNER:
        if values.get(name) not in (None, (), [], "none"):
            raise InputError(f"{flag_name(name)} does not apply to `testbed plan`, which lays out and sizes the fleet.")
    if not axes:
        parse_settings("plan", grid.fixed)
    return with_profile_defaults(grid.point({axis: choices[0] for axis, choices in axes.items()}).settings)


def layouts(values: Mapping[str, Any], longest_request: int, warnings: list[str] | None = None) -> list[Values]:
    """Each is the user's values with one of every list, and the layout's own. Raises `InputError` if none fits.

    `warnings` gets the reason for each combination of the lists that has no layout.
    """
    grid = SettingsGrid("plan", values, PolicySpecs)
    axes = grid.axes
    too_many = InputError(f"The lists make over {MAX_LAYOUTS:,} layouts. Shorten them, or name a --gpu.")
    if grid.size > MAX_LAYOUTS:
        raise too_many
    found: list[Values] = []
    faults: list[InputError] = []
    for combination in product(*axes.values()):
        settings = with_profile_defaults(grid.point(dict(zip(axes, combination, strict=True))).settings)
        given = {
            name: getattr(settings, name) for name in settings.model_fields_set if getattr(settings, name) is not None
        }
        fitting = [
            layout for kind in _kinds(given, settings) for layout in _sizes(kind, settings, longest_request, faults)
        ]
        found += fitting
        if not fitting and faults and warnings is not None:
            warnings.append(f"Left out of the plan: {faults[-1]}")
        if len(found) > MAX_LAYOUTS:
            raise too_many
    if not found:
        raise faults[-1 if "does not fit" in str(faults[0]) else 0]
    return found


def _is_fixed_hardware(settings: Settings) -> bool:
    """Whether step times come from something that knows of no other hardware."""
    return bool(settings.step_time or (settings.profile and SimBackend(settings).pricing.deployment is None))


def _kinds(given: Values, settings: Settings) -> Iterator[Values]:
    if _is_fixed_hardware(settings):
        yield given
        return
    plain = "quantization" not in given and checkpoint_format(find_model(settings.model)) == "none"
    for gpu in [given["gpu"]] if "gpu" in given else GPUS:
        yield given | {"gpu": gpu}
        if find_gpu(gpu).fp8_tflops and plain:
            yield given | {"gpu": gpu, "quantization": "fp8"}


def _sizes(kind: Values, settings: Settings, longest_request: int, faults: list[InputError]) -> Iterator[Values]:
    if _is_fixed_hardware(settings):
        shapes: list[tuple[int, int]] = [(settings.tensor_parallel_size, settings.pipeline_parallel_size)]
    else:
        tps = [kind[TP]] if TP in kind else [tp for tp in (1, 2, 4, 8, 16) if tp <= settings.gpus_per_node]
        shapes = [
            (tp, pp)
            for tp in tps
            for pp in ([kind[PP]] if PP in kind else (1, 2, 4, 8))
            if tp * pp <= _MAX_GPUS or PP in kind
        ]
    fewest = None
    for tp, pp in sorted(shapes, key=lambda shape: (shape[0] * shape[1], shape[1])):
        if fewest and tp * pp > fewest * (_MAX_TIMES if pp == 1 or PP in kind else 2):
            continue
        if pp > 2 and PP not in kind and TP not in kind and tp < min(8, settings.gpus_per_node):
            continue
        layout = kind | {TP: tp, PP: pp}
        try:
            pricing = SimBackend(parse_settings("plan", layout)).pricing
            limit = settings.max_model_len or (pricing.deployment.model.max_len if pricing.deployment else None)
            if pricing.config.max_model_len < min(longest_request, limit or longest_request) and pricing.deployment:
                raise InputError(f"The KV pool holds no request of {longest_request:,} tokens. Use a larger --gpu.")
        except InputError as error:
            faults.append(error)
            continue
        fewest = fewest or tp * pp
        yield layout
