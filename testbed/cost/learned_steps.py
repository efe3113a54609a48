"""Step times learned from the steps that an engine takes, for policies that need a predictor."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from testbed.policy.core.output import SchedulerOutput

_MEMORY = 0.998
# Typical sizes of the terms, which keep the equations well conditioned.
_SCALES = np.array([1.0, 100.0, 10.0, 1e4, 1e5])
# A hiccup of the machine can at most halve the steps that a policy plans.
_MAX_OVERRUN = 2.0


class LearnedSteps:
    """A fixed time, and one for each token, sampled position, token of decode context and pair of prefill attention.

    The fit is on relative error, so a step that stalls has little weight, and it slowly forgets old steps.
    Before the first step it predicts 0.
    """

    def __init__(self, weights: Sequence[float] = ()) -> None:
        """Given the `weights` of another, it predicts as that did until it observes a step."""
        self._products = np.eye(len(_SCALES)) * 1e-9
        self._targets = np.zeros(len(_SCALES))
        self._recent: deque[tuple[int, ...]] = deque(maxlen=round(8 / (1 - _MEMORY)))
        self._weights: np.ndarray | None = np.array(weights) if weights else None
        self._mixed: deque[tuple[int, ...]] = deque(maxlen=200)
        self._overrun: float | None = 1.0

    @property
    def weights(self) -> list[float]:
        return list(map(float, self._fitted()))

    def observe(self, plan: SchedulerOutput, duration_ns: int) -> None:
        """Steps are only noted until a prediction is asked for, which under most policies is never."""
        self._recent.append((*_terms(plan), duration_ns))
        self._weights = None
        if plan.decodes and plan.prefills:
            self._mixed.append(self._recent[-1])
            self._overrun = None

    def step_ns(self, plan: SchedulerOutput) -> int:
        return round(float(_terms(plan) / _SCALES @ self._fitted()) * 1e6)

    def overrun(self) -> float:
        """The factor on their predictions within which 9 in 10 of the last steps that stalled decodes ended."""
        if self._overrun is None:
            steps = np.array(self._mixed, dtype=float)
            ratios = steps[:, -1] / np.maximum(1, steps[:, :-1] / _SCALES @ self._fitted() * 1e6)
            self._overrun = float(np.clip(np.sort(ratios)[len(ratios) * 9 // 10], 1, _MAX_OVERRUN))
        return self._overrun

    def _fitted(self) -> np.ndarray:
        if self._weights is None:
            from scipy.optimize import nnls

            steps = np.array(self._recent, dtype=float).reshape(-1, len(_SCALES) + 1)
            self._recent.clear()
            rows = steps[:, :-1] / _SCALES / np.maximum(1e-3, steps[:, -1:] / 1e6)
            faded, kept = rows * _MEMORY ** np.arange(len(rows))[::-1, None], _MEMORY ** len(rows)
            self._products, self._targets = (
                kept * self._products + faded.T @ rows,
                kept * self._targets + faded.sum(axis=0),
            )
            ridge = np.eye(len(_SCALES)) * 1e-9 * (1 + self._products.trace())
            root = np.linalg.cholesky(self._products + ridge)
            self._weights = nnls(root.T, np.linalg.solve(root, self._targets), maxiter=1000)[0]
        return self._weights


def _terms(plan: SchedulerOutput) -> tuple[int, ...]:
    sampled, pairs = plan.decodes, 0
    for chunk in plan.prefills:
        sampled += chunk.samples
        pairs += chunk.pairs
    return 1, plan.tokens, sampled, plan.decode_context, pairs
