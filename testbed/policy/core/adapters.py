"""The scheduler's side of LoRA: only `max_loras` adapters run at once, each in a slot on the device."""

from testbed.policy.core.output import SchedulerOutput
from testbed.policy.request import Request
from testbed.policy.schedulers.base import SchedulerPolicy
from testbed.policy.view import SchedulerView


class AdapterGate(SchedulerPolicy):
    """Goes around a scheduler policy. As in vLLM, a request whose adapter finds no slot is overtaken.

    It leaves the policy's queue, marked as `passed_over`, and rejoins it when a slot is free.
    """

    def __init__(self, policy: SchedulerPolicy, slots: int) -> None:
        self._policy, self._slots = policy, slots
        self._aside: dict[Request, None] = {}
        # The adapters on the device, the least recently used first.
        self._slot_of: dict[str, int] = {}

    def add(self, request: Request) -> None:
        self._policy.add(request)

    def remove(self, request: Request) -> None:
        if request in self._aside:
            del self._aside[request]
        else:
            self._policy.remove(request)

    def next(self, view: SchedulerView) -> Request | None:
        active = {request.adapter for request in view.running} - {""}
        while self._aside and len(active) < self._slots:
            request, _ = self._aside.popitem()
            self._policy.add(request)
            request.passed_over = False
        while len(self._aside) < view.num_waiting and (first := self._policy.next(view)):
            if not first.adapter or first.adapter in active or len(active) < self._slots:
                return first
            first.passed_over = True
            self._policy.remove(first)
            self._aside[first] = None
        return None

    def reserved_tokens(self, request: Request) -> int:
        return self._policy.reserved_tokens(request)

    def prefills_first(self, view: SchedulerView) -> bool:
        return self._policy.prefills_first(view)

    def progressed(self, request: Request, tokens: int) -> None:
        if not self._policy.skips_steps:
            self._policy.progressed(request, tokens)

    def place_adapters(self, plan: SchedulerOutput) -> None:
        """Gives each of a settled plan's adapters a slot."""
        wanted = {name: None for chunk in plan.chunks if (name := chunk.request.adapter)}
        slot_of = {name: self._slot_of.pop(name) for name in wanted if name in self._slot_of}
        plan.adapter_loads = [name for name in wanted if name not in slot_of]
        for name in plan.adapter_loads:
            taken = len(self._slot_of) + len(slot_of)
            slot_of[name] = taken if taken < self._slots else self._slot_of.pop(next(iter(self._slot_of)))
        self._slot_of |= slot_of
        plan.adapter_slots = slot_of
