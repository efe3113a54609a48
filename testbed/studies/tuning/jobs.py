"""What the tuner's jobs share. Each runs by itself, on any worker, and gives plain JSON."""

from collections.abc import Callable
from contextlib import closing
from functools import wraps
from typing import Protocol, Required, TypedDict, TypeVar, cast

from testbed.config.settings import Settings
from testbed.errors import InputError, PolicyError
from testbed.json_types import Json
from testbed.studies.search.probe import Probe
from testbed.studies.tuning.summary import TrialState

# What a configuration may raise on each back end.
_ERRORS = {"sim": (InputError, PolicyError), "real": (InputError, RuntimeError, MemoryError)}


class JobResult(TypedDict, total=False):
    """The keys that every job of the tuner gives."""

    state: Required[TrialState]
    # The engine's resolved limits, unless it failed to start.
    engine: Json
    # The requests that the job sent, unless it failed.
    sent: int
    # Only if it failed: why, and whether the settings were refused.
    error: str
    bad_input: bool


class _ProbeJob(Protocol):
    @property
    def backend(self) -> str: ...

    @property
    def settings(self) -> Settings: ...


JobT = TypeVar("JobT", bound=_ProbeJob)
ResultT = TypeVar("ResultT", bound=JobResult)


def with_probe(function: Callable[[JobT, Probe], ResultT]) -> Callable[[JobT], ResultT]:
    """Gives a job function a probe of the job's settings.

    A configuration that is refused, or that breaks the engine, is a result like any other, with the state "failed".
    """

    @wraps(function)
    def run(job: JobT) -> ResultT:
        started: Json = {}
        try:
            with closing(Probe(job.backend, job.settings)) as probe:
                started["engine"] = probe.backend.limits
                result = function(job, probe)
                return cast(ResultT, {**started, **result, "sent": probe.requests_sent})
        except _ERRORS[job.backend] as error:
            return cast(ResultT, {**started, **failure(error)})

    return run


def failure(error: BaseException) -> JobResult:
    """Returns the result of a job that raised `error`."""
    return {"state": "failed", "error": str(error) or repr(error), "bad_input": isinstance(error, InputError)}
