"""Decides which library runs the decodes, and which the prompts, of the layers with one spec."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import cache, partial
from pkgutil import resolve_name
from typing import NamedTuple

from testbed.errors import InputError
from testbed.kernels.attention.library import AttentionLibrary, AttentionSetup, Chunk
from testbed.kernels.attention.registry import ATTENTION_LIBRARIES
from testbed.kernels.attention.routing import PrefillRoute, Prepare, Routes
from testbed.kernels.attention.trial_steps import TrialStep
from testbed.kernels.choosing import Choice, choose, record, require
from testbed.kernels.timing import Work

# Each sequence's new tokens, and its context with them.
_Step = tuple[tuple[int, int], ...]
# Makes its routes when it is tried, so that a library that cannot be imported is only passed over.
_Candidate = Callable[[], Routes]


class _Trial(NamedTuple):
    """A kind of step that has a choice of its own."""

    subject: str
    # The least `Chunk.scores` of a step's costliest chunk, or 0 for decodes.
    min_scores: int
    timed: tuple[_Step, ...]
    # Whether launches are hidden, by a graph or behind the layer's long products.
    in_graph: bool = True


_DECODES = ((1, 700),) * 32
_DECODE_TRIAL = _Trial("decode attention", 0, (((1, 2048),), ((1, 1024),) * 32, ((1, 500),) * 128))
# Copying keys and launching more kernels pay only beside enough work, so each size of prompt has its own choice.
_PREFILL_TRIALS = (
    _Trial("prefill attention of short prompts", 30_000, (((256, 256),), (*_DECODES, (1000, 1000))), in_graph=False),
    _Trial("prefill attention", 1_500_000, (((2048, 2048),), (*_DECODES, (2016, 2016)), ((512, 4096),))),
    _Trial(
        "prefill attention of long prompts",
        6_000_000,
        (((4096, 4096),), (*_DECODES, (2016, 8064)), ((3700, 3700), (3000, 3000), (1492, 1492))),
    ),
)
# The fewest that a timed chunk has after a longer cached context. With 64, a copy of the keys would double the time.
_MIN_TIMED_QUERIES = 512
# These are only compared with the reference. They have padding, prefix hits, and lengths that end within a block.
# The long one starts where a tile of `cudnn.py` ends, so that its first query merges one key with thousands.
_CHECKED_DECODES: _Step = ((1, 300), (1, 17), (1, 1), (1, 0))
_CHECKED_PREFILLS: tuple[_Step, ...] = (((1, 130), (37, 37), (20, 85), (1, 33), (70, 710)), ((2040, 13_304),))
# A context that passes a longer window would take too much memory.
_MAX_CHECKED_WINDOW = 32_768
# Of the chunk that passes the window. Every library with windows takes so many.
_CHECKED_WINDOW_QUERIES = 64


def select_routes(setup: AttentionSetup, own_name: str, own: Prepare, library_name: str | None) -> Routes:
    """Returns routes to the named library, or with None to whichever is fastest. `own` is the back end's kernel.

    Raises `InputError` if the named library cannot run these layers, or differs from the reference.
    """
    selection = _Selection(setup, own_name, own)
    if library_name:
        return selection.named(library_name)
    return selection.fastest()


class _Selection:
    def __init__(self, setup: AttentionSetup, own_name: str, own: Prepare) -> None:
        self._setup = setup
        self._own_name = own_name
        self._own = own
        self._classes: dict[str, type[AttentionLibrary]] = {
            name: resolve_name(path) for name, path in ATTENTION_LIBRARIES.items()
        }
        self._libraries: dict[str, AttentionLibrary] = {}

    def fastest(self) -> Routes:
        setup = self._setup
        usable = [name for name, kind in self._classes.items() if not kind.why_unusable(setup) and kind.is_prebuilt()]
        decoders = [name for name in usable if self._classes[name].can_decode(setup)]
        candidates = {name: partial(self._decode_routes, name) for name in decoders}
        decode = self._library_or_own(self._choose(_DECODE_TRIAL, {self._own_name: Routes, **candidates}))
        most_scores = Chunk(setup.max_model_len, setup.max_model_len).scores(setup.spec.window)
        trials = [trial for trial in _PREFILL_TRIALS if trial.min_scores <= most_scores]
        prefill = tuple(self._fastest_prefill(trial, decode, usable) for trial in trials)
        return Routes(decode, prefill, _MIN_TIMED_QUERIES)

    def named(self, name: str) -> Routes:
        flag = f"--attention-backend {name}"
        reason = self._classes[name].why_unusable(self._setup)
        if reason:
            raise InputError(f"{flag} cannot run here: {reason}. Leave the flag out.")
        decode = None
        subject = self._subject(_DECODE_TRIAL.subject)
        if self._classes[name].can_decode(self._setup):
            require(subject, name, partial(self._decode_routes, name), self._checker(_DECODE_TRIAL), flag)
            decode = self._library(name)
        else:
            record(Choice(subject, self._own_name, f"{name} has no decode kernel for this GPU and cache"))
        candidate = partial(self._prefill_routes, decode, name)
        require(self._subject("prefill attention"), name, candidate, self._checker(_PREFILL_TRIALS[-1]), flag)
        return candidate()

    def _fastest_prefill(self, trial: _Trial, decode: AttentionLibrary | None, names: Sequence[str]) -> PrefillRoute:
        """Chooses a library for chunks of any length, and then tries any with fixed shapes on top of that one."""
        fixed = [name for name in names if self._classes[name].has_fixed_shapes]
        candidates = {name: partial(self._prefill_routes, decode, name) for name in names if name not in fixed}
        candidates = {self._own_name: partial(Routes, decode), **candidates}
        general_name = self._choose(trial, candidates)
        general = self._library_or_own(general_name)
        if fixed:
            candidates = {general_name: candidates[general_name]}
            candidates |= {name: partial(self._prefill_routes, decode, name, general) for name in fixed}
            subject = f"{trial.subject} at lengths that fit {' or '.join(fixed)}"
            picked = self._choose(trial._replace(subject=subject), candidates)
            if picked != general_name:
                return PrefillRoute(trial.min_scores, self._library(picked), general)
        return PrefillRoute(trial.min_scores, general)

    def _choose(self, trial: _Trial, candidates: Mapping[str, _Candidate]) -> str:
        """Returns the name of the fastest candidate. The first is the default."""
        window = self._setup.spec.window
        step_of = cache(self._step)
        check = self._checker(trial)

        def is_right(candidate: _Candidate) -> bool:
            with ExitStack() as stack:
                for name in candidates.keys() - {self._own_name}:
                    stack.enter_context(self._classes[name].without_compiling())
                return check(candidate)

        def workloads(candidate: _Candidate) -> list[Work]:
            steps = map(step_of, trial.timed)
            return [partial(step.run, candidate().prepare(step.batch, window, self._own)) for step in steps]

        return choose(
            self._subject(trial.subject),
            candidates,
            is_right=is_right,
            workloads=workloads,
            device=self._setup.device,
            # All GPUs of one kind share a verdict.
            sizes=self._setup._asdict() | {"device": None},
            in_graph=trial.in_graph,
        )

    def _checker(self, trial: _Trial) -> Callable[[_Candidate], bool]:
        window = self._setup.spec.window
        checked = list(_CHECKED_PREFILLS) if trial.min_scores else [_CHECKED_DECODES]
        if 0 < window <= _MAX_CHECKED_WINDOW:
            query_len = _CHECKED_WINDOW_QUERIES if trial.min_scores else 1
            checked.append(((query_len, query_len + window * 9 // 8),))
        step_of = cache(self._step)

        def is_right(candidate: _Candidate) -> bool:
            routes = candidate()
            steps = map(step_of, [*checked, *trial.timed])
            return all(step.is_right(routes.prepare(step.batch, window, self._own)) for step in steps)

        return is_right

    def _step(self, lengths: _Step) -> TrialStep:
        return TrialStep(self._setup, [Chunk(*pair) for pair in lengths])

    def _decode_routes(self, name: str) -> Routes:
        return Routes(decode=self._library(name))

    def _prefill_routes(
        self, decode: AttentionLibrary | None, name: str, fallback: AttentionLibrary | None = None
    ) -> Routes:
        return Routes(decode, (PrefillRoute(1, self._library(name), fallback),))

    def _library_or_own(self, name: str) -> AttentionLibrary | None:
        return None if name == self._own_name else self._library(name)

    def _library(self, name: str) -> AttentionLibrary:
        if name not in self._libraries:
            self._libraries[name] = self._classes[name](self._setup)
        return self._libraries[name]

    def _subject(self, subject: str) -> str:
        window = self._setup.spec.window
        return f"{subject} in a window of {window}" if window else subject
