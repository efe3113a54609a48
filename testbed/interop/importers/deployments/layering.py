"""Lays the user's settings over those of `--deployment`."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from testbed.config.engines.vllm_plugin import ENGINE_KINDS
from testbed.config.fields import SEARCHES, listed, pairs
from testbed.config.settings import FLAGS, Settings, flag_name, settings_where
from testbed.errors import InputError
from testbed.interop.importers.deployments.reading import read_deployment
from testbed.interop.importers.deployments.vllm_plugin import is_same_policy
from testbed.policy.settings import PRESETS

Values = dict[str, Any]

_FROM_FILE = settings_where(lambda flag: flag.is_from_file)
_SIDES = ("prefill_config", "decode_config")
# They mean something else on another engine, or nothing.
_OF_ONE_ENGINE = (*_FROM_FILE, *ENGINE_KINDS, "engine_version", "policy_param", "gpu_memory_utilization")
# A plan keeps these, and chooses all else afresh.
_KEPT_BY_PLAN = (
    *("model", "engine", "engine_version", "dtype", "max_model_len", "language_model_only", "mamba_ssm_cache_dtype"),
    *("speculative_config", "lora_modules", "max_loras", *_FROM_FILE),
)
_CORRECTED_IN_PLAN = ("model", "max_model_len", "dtype", "lora_modules")
_FILLED_IN_PLAN = ("gpu", "gpus_per_node", "nvlink_domain_gpus", "network_gb_s")


def with_deployment(command: str, given: Mapping[str, Any]) -> Values:
    """Returns plain settings: those of the file `given["deployment"]`, with the others on top. Raises `InputError`."""
    given = dict(given)
    path = given.pop("deployment")
    if not isinstance(path, str | Path):
        raise InputError("--deployment takes the name of one file.")
    given = {name: value for name, value in given.items() if value is not None}
    warnings: list[str] = []
    # `advise` takes the acceptance rate from the metrics, so the file's speculation is read without the user's.
    promised = {"speculative_config": {"acceptance_rate": "observed"}} if command == "advise" else {}
    in_file = read_deployment(Path(path).expanduser(), promised | given, warnings)
    if promised:
        # An export's comment has the rate that was once assumed.
        for key in ("acceptance_rate", "measured"):
            in_file.get("speculative_config", {}).pop(key, None)
    # The SLOs of the plug-in's policies are the study's, and no part of what it may change.
    if slos := in_file.pop("slo", None):
        given.setdefault("slo", slos)
    # Without a GPU, `advise` fits an unknown device.
    if command != "advise":
        _warn_if_no_gpu(command, in_file | given, warnings)
    # A search's list leaves the file's value as the baseline.
    fixed = {name: value for name, value in given.items() if not (command == "tune" and _is_list(name, value))}
    running = _yielding_to(in_file, fixed, warnings)
    merged = {name: _merged(name, running.get(name), value) for name, value in given.items()}
    values = running | merged
    if command == "plan":
        values = _planned(running) | merged
        values["running_config"] = _running_in_plan(in_file, merged)
    elif command in SEARCHES:
        still_open = {name: value for name, value in running.items() if name not in (*fixed, *_FROM_FILE)}
        values["running_config"] = still_open | _open_parameters(running, given)
    return values | {"deployment_warnings": list(dict.fromkeys(warnings))}


def _is_list(name: str, value: Any) -> bool:
    """Says whether a search is given several values of a setting. The file's is then still the baseline."""
    flag = FLAGS.get(name)
    return bool(flag and flag.sweepable and not flag.repeatable and flag.metavar != "PAIRS" and len(listed(value)) > 1)


def _yielding_to(running: Values, given: Mapping[str, Any], warnings: list[str]) -> Values:
    """Returns the file's settings, less those that the `given` ones would conflict with or that would hide them."""
    dropped: set[str] = set()
    if "engine" in given and str(given["engine"]).lower() != running["engine"]:
        dropped.update(_OF_ONE_ENGINE)
        warnings.append(
            f"--engine replaces the file's {running['engine']}, whose own flags and memory share are left out."
        )
    if "replicas" in given or "pool" in given:
        if "pool" in running or "prefill_replicas" in running:
            other = flag_name("replicas" if "replicas" in given else "pool")
            raise InputError(f"{other} cannot say which of the file's pools it means. Change the count in the file.")
        dropped.add("replicas")
        count = str(given.get("replicas"))
        if count.isdecimal() and int(count) % running.get("attn_dp_size", 1):
            # As vLLM's own flag, it then says how many ranks the one server has.
            running = running | {"attn_dp_size": int(count)}
    if given.keys() & {"prefill_replicas", "decode_replicas"}:
        dropped.update(("replicas", "pool"))
    if "gpu_memory_utilization" in given:
        dropped.add("num_blocks")
    replaced = _replaced_policies(running, given)
    dropped.update(replaced)
    parameters = running.get("policy_param", {})
    parameters = {key: value for key, value in parameters.items() if key.partition(".")[0] not in replaced}
    running = running | {"policy_param": parameters}
    if not parameters:
        dropped.add("policy_param")
    if given.get("kv_tier") == "none":
        dropped.add("kv_tier_gib")

    def kept(values: Values) -> Values:
        return {name: value for name, value in values.items() if name not in dropped}

    def kept_in_pool(values: Values) -> Values:
        return {
            name: value for name, value in kept(values).items() if name not in given or name == "speculative_config"
        }

    running = kept(running)
    for side in running.keys() & set(_SIDES):
        running[side] = kept_in_pool(running[side])
        # The user's acceptance rate joins the decode side's proposer.
        if "speculative_config" in running[side]:
            running["speculative_config"] = running[side].pop("speculative_config")
    if "pool" in running:
        running["pool"] = [kept_in_pool(pool) for pool in running["pool"]]
    return running


def _replaced_policies(running: Values, given: Mapping[str, Any]) -> set[str]:
    """Returns the kinds for which the user chooses another policy than the file's, whose parameters then go too."""
    replaced = {kind for kind in ENGINE_KINDS if kind in given and not is_same_policy(given[kind], running.get(kind))}
    if given.get("preset", "none") != "none":
        replaced.update(("scheduler", "router"), *(PRESETS.get(str(name), ()) for name in listed(given["preset"])))
    return replaced


def _merged(name: str, from_file: Any, given: Any) -> Any:
    """Returns the user's value. Pairs, such as a policy's parameters, replace the file's one by one."""
    if isinstance(from_file, dict) and name != "lora_modules":
        with suppress(ValueError):
            return from_file | pairs(given)
    return given


def _warn_if_no_gpu(command: str, values: Mapping[str, Any], warnings: list[str]) -> None:
    pools = [*(values.get(side) for side in _SIDES), *listed(values.get("pool"))]
    if values.keys() & {"gpu", "profile", "step_time"} or any(
        isinstance(pool, dict) and "gpu" in pool for pool in pools
    ):
        return
    subject = "what runs now is taken to have" if command == "plan" else "these results are for"
    warnings.insert(
        0, f"The file names no GPU, so {subject} the default, {Settings().gpu}. Give --gpu if it has another."
    )


def _planned(running: Values) -> Values:
    """Returns the file's settings that every fleet of a plan has."""
    decode: Values = running.get("decode_config") or next(iter(running.get("pool", ())), {})
    return {name: value for name, value in (running | decode).items() if name in _KEPT_BY_PLAN}


def _running_in_plan(in_file: Values, given: Values) -> Values:
    """Returns what runs now. A plan's flags narrow its search, so most of them only fill the file's gaps."""
    corrections = {name: given[name] for name in _CORRECTED_IN_PLAN if name in given}
    if "speculative_config" in in_file | in_file.get("decode_config", {}):
        corrections["speculative_config"] = given["speculative_config"]
    if "engine_version" in given and "engine" not in given:
        corrections["engine_version"] = listed(given["engine_version"])[0]
    gaps = {name: listed(given[name])[0] for name in _FILLED_IN_PLAN if name in given}
    return _yielding_to(gaps | in_file, corrections, []) | corrections


def _open_parameters(running: Values, given: Mapping[str, Any]) -> Values:
    """Returns the file's policy parameters that the user has not fixed."""
    if "policy_param" not in given or "policy_param" not in running:
        return {}
    with suppress(ValueError):
        fixed = pairs(given["policy_param"])
        return {"policy_param": {key: value for key, value in running["policy_param"].items() if key not in fixed}}
    return {}
