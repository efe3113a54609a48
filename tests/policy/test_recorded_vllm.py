"""Decisions recorded from vLLM 0.35.0's own scheduler."""

from dataclasses import replace

import pytest

from testbed.policy.eviction.lru import LeastRecentlyUsed
from testbed.policy.plugins.registry import Policies
from testbed.studies.validation.scheduler_cases import read_cases, replay
from tests.helpers import CASE_FILES, engine_config, policies_named

CASES = [case for file in CASE_FILES for case in read_cases(file)]


def test_all_ninety_cases_are_here():
    assert len(CASES) == 90
    assert all(case.steps for case in CASES)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
@pytest.mark.parametrize("decode_batch", [True, False])
def test_every_step_is_as_recorded(case, decode_batch):
    policies = policies_named(engine_config(), scheduler=case.config.policy)
    policies.scheduler.skips_steps = decode_batch
    verdict = replay(case, policies)
    assert verdict.steps == case.steps
    assert verdict.first_difference is None


def test_another_eviction_order_is_noticed():
    class MostRecentlyUsed(LeastRecentlyUsed):
        def victim(self):
            return next(reversed(self._runs))

    cases = [case for case in CASES if case.name.startswith("shared_evict") and case.config.policy == "fcfs"]
    verdicts = [replay(case, replace(Policies(), eviction=MostRecentlyUsed())) for case in cases]
    assert any(verdict.first_difference is not None for verdict in verdicts)
