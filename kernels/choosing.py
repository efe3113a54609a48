"""Chooses among several ways to compute one thing, by trying them on the device at start-up.

The first candidate is the default. Another is taken only if it agrees with the reference and is clearly faster, so
one that has never run on this GPU can be neither wrong nor slower. Each rank of a parallel engine chooses for itself,
so candidates must be interchangeable, and a trial may not communicate.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import geometric_mean
from typing import TypeVar

import torch

from testbed.errors import InputError
from testbed.kernels.timing import Work, time_in_turns, timer
from testbed.kernels.verdicts import VerdictFile

Candidate = TypeVar("Candidate")

# Of a candidate's time to the default's, over all workloads. A smaller gain is within the noise of so short a trial.
_MAX_MEAN_TIME_RATIO = 0.97
# The same on any one workload.
_MAX_TIME_RATIO = 1.03
_DIFFERS = "it differs from the reference"
_OUT_OF_MEMORY = "it ran out of memory"


@dataclass
class Choice:
    """Which candidate was picked for a subject, such as "prefill attention", and why."""

    subject: str
    picked: str
    reason: str
    # For each candidate that was timed, one call of each workload.
    times_s: dict[str, list[float]] = field(default_factory=dict)
    # What is wrong with each candidate that raised or differed.
    passed_over: dict[str, str] = field(default_factory=dict)

    def describe(self) -> str:
        return f"{self.subject}: {self.picked} ({self.reason})"

    def notices(self) -> list[str]:
        return [f"For {self.subject}, {name} is passed over: {fault}." for name, fault in self.passed_over.items()]


_choices: dict[str, Choice] = {}


def choices_made() -> list[Choice]:
    """Returns this process's latest choice for each subject, since `forget_choices`."""
    return list(_choices.values())


def forget_choices() -> None:
    _choices.clear()


def record(choice: Choice) -> None:
    """Adds to the list that the engine prints and stores. `choose` and `require` do so themselves."""
    _choices[choice.subject] = choice


@torch.inference_mode()
def choose(
    subject: str,
    candidates: Mapping[str, Candidate],
    *,
    is_right: Callable[[Candidate], bool],
    workloads: Callable[[Candidate], Sequence[Work]],
    device: torch.device,
    sizes: object,
    in_graph: bool = False,
) -> str:
    """Returns the name of the candidate to use. The first is taken to be right, and is kept unless another is faster.

    `is_right` compares a candidate with the reference. `workloads` returns the calls to time, the same for each
    candidate: the winner is faster on average, and slower on none. With `in_graph`, a GPU replays them from a CUDA
    graph, which leaves out the time to launch them.

    The verdict is kept on disk under the `repr` of `sizes`, which must hold all that it depends on apart from the
    device, the libraries and the kernels' source. A later start only compares the winner with the reference again.
    """
    default, *others = candidates
    if not others:
        record(Choice(subject, default, "the only candidate"))
        return default

    file = VerdictFile(device, (subject, list(candidates), sizes, in_graph))
    choice = file.read(Choice)
    if choice and choice.picked in others and _fault_of(candidates[choice.picked], is_right):
        choice = None
    if not choice or choice.picked not in candidates:
        choice = run_trial(subject, candidates, is_right, workloads, device, in_graph)
        # Another start may have more memory to spare.
        if _OUT_OF_MEMORY not in choice.passed_over.values():
            file.write(choice)
    record(choice)
    return choice.picked


@torch.inference_mode()
def require(subject: str, name: str, candidate: Candidate, is_right: Callable[[Candidate], bool], flag: str) -> None:
    """Checks a candidate that the user named with `flag`, such as "--attention-backend cudnn". Raises `InputError`."""
    fault = _fault_of(candidate, is_right)
    if fault:
        raise InputError(f"{flag} cannot run {subject} here: {fault}. Leave the flag out.")
    record(Choice(subject, name, f"named by {flag.split()[0]}"))


def run_trial(
    subject: str,
    candidates: Mapping[str, Candidate],
    is_right: Callable[[Candidate], bool],
    workloads: Callable[[Candidate], Sequence[Work]],
    device: torch.device,
    in_graph: bool,
) -> Choice:
    """Tries the candidates as `choose` does, but neither keeps nor records the verdict."""
    default, *others = candidates
    faults = {name: fault for name in others if (fault := _fault_of(candidates[name], is_right))}
    timers = {}
    if len(faults) < len(others):
        for name in [name for name in candidates if name not in faults]:
            try:
                timers[name] = [timer(work, device, in_graph) for work in workloads(candidates[name])]
            except Exception as error:
                faults[name] = describe_error(error)
    if default in faults:
        return Choice(
            subject, default, "the default, which could not be timed", {}, dict.fromkeys(others, faults[default])
        )
    if len(timers) < 2:
        return Choice(subject, default, "no other candidate works here", {}, faults)

    times_s = time_in_turns(timers)
    mean_ratios = {}
    for name, own_s in times_s.items():
        ratios = [time_s / default_s for time_s, default_s in zip(own_s, times_s[default], strict=True)]
        if max(ratios) <= _MAX_TIME_RATIO:
            mean_ratios[name] = geometric_mean(ratios)
    best = min(mean_ratios, key=mean_ratios.__getitem__)
    if mean_ratios[best] > _MAX_MEAN_TIME_RATIO:
        return Choice(subject, default, "no other candidate is clearly faster", times_s, faults)
    return Choice(subject, best, f"{1 / mean_ratios[best]:.2f} times as fast as {default}", times_s, faults)


def _fault_of(candidate: Candidate, is_right: Callable[[Candidate], bool]) -> str | None:
    """Returns why a candidate cannot be used, or None if it can."""
    try:
        return None if is_right(candidate) else _DIFFERS
    # Compilers and libraries fail with errors of every type.
    except Exception as error:
        return describe_error(error)


def describe_error(error: Exception) -> str:
    """Returns the first line of an error, to end a notice with."""
    # Only torch's allocator has a type for it. The driver, Triton, cuBLAS and cuDNN say so in words.
    if isinstance(error, torch.OutOfMemoryError) or re.search("out of memory|ALLOC(ATION)?_FAILED", str(error)):
        return _OUT_OF_MEMORY
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return lines[0].rstrip(".")
