"""A testbed for LLM serving: one scheduler drives a simulator, a real engine and a tuner."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from testbed.dashboards.paper.export import save_figures
    from testbed.errors import EngineError, InputError, PolicyError
    from testbed.real.llm import LLM
    from testbed.results.run import Run
    from testbed.results.storage.store import load_run
    from testbed.serving.params import BeamSearchParams, SamplingParams
    from testbed.serving.structured import StructuredOutputsParams
    from testbed.studies.api import advise_deployment, benchmark, plan_fleet, simulate, tune_config
    from testbed.studies.search.journal import load_study
    from testbed.studies.validation.conformance import check_policy

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "BeamSearchParams",
    "EngineError",
    "InputError",
    "PolicyError",
    "Run",
    "SamplingParams",
    "StructuredOutputsParams",
    "advise_deployment",
    "benchmark",
    "check_policy",
    "load_run",
    "load_study",
    "plan_fleet",
    "save_figures",
    "simulate",
    "tune_config",
]

# Each is imported on first use, so that simulating never loads torch.
_MODULE_BY_NAME = {
    "LLM": "real.llm",
    "BeamSearchParams": "serving.params",
    "EngineError": "errors",
    "InputError": "errors",
    "PolicyError": "errors",
    "Run": "results.run",
    "SamplingParams": "serving.params",
    "StructuredOutputsParams": "serving.structured",
    "advise_deployment": "studies.api",
    "benchmark": "studies.api",
    "check_policy": "studies.validation.conformance",
    "load_run": "results.storage.store",
    "load_study": "studies.search.journal",
    "plan_fleet": "studies.api",
    "save_figures": "dashboards.paper.export",
    "simulate": "studies.api",
    "tune_config": "studies.api",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'testbed' has no attribute {name!r}")
    return getattr(import_module(f"testbed.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    """Leaves out what is not installed, since `help` fetches every name listed."""
    names = [*__all__, "__version__"]
    if not find_spec("torch"):
        names.remove("LLM")
    return names
