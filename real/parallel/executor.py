"""The executor of an engine on several devices: it sends each step to the other ranks, and runs it on its own."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from testbed.policy.request import OffloadedKV
from testbed.real.models.shard import Shard
from testbed.real.parallel import messages
from testbed.real.parallel.worker_group import WorkerGroup
from testbed.real.worker.executor import Executor, IncomingKV, StepResult, WorkerStep
from testbed.real.worker.transfers import as_bytes, from_bytes
from testbed.real.worker.worker import Worker


class ParallelExecutor(Executor):
    def __init__(self, worker: Worker, worker_group: WorkerGroup, shard: Shard) -> None:
        self._worker, self._worker_group = worker, worker_group
        self._shards = [replace(shard, rank=rank) for rank in range(len(worker_group) + 1)]
        self.input_size = worker.input_size
        self._numbers: WeakKeyDictionary[OffloadedKV, int] = WeakKeyDictionary()
        self._next_numbers = count()
        self._unfinished = 0

    def padded_size(self, decodes: int) -> int | None:
        return self._worker.padded_size(decodes)

    def submit(self, step: WorkerStep) -> Callable[[], StepResult]:
        told = self._as_message(step)
        if step.arrivals:
            encoded = []
            for shard in self._shards[1:]:
                told.arrivals = [(ids, as_bytes(shard.of_kv(kv))) for ids, kv in step.arrivals]
                encoded.append(messages.encode(told))
            step = step._replace(arrivals=[IncomingKV(ids, self._shards[0].of_kv(kv)) for ids, kv in step.arrivals])
        else:
            encoded = [messages.encode(told)] * len(self._worker_group)
        self._unfinished += 1
        self._worker_group.tell(encoded)

        def compute() -> StepResult:
            with self._worker_group.in_step():
                computed = self._worker.compute(step)
            self._unfinished -= 1
            return computed

        return compute

    def read_blocks(self, block_ids: Sequence[int]) -> Tensor:
        own, replies = self._worker_group.together(
            messages.Read(list(block_ids)), lambda: self._worker.read_blocks(block_ids)
        )
        sizes = self._shards[0].whole
        whole = own.new_empty(len(own), sizes.num_layers, 2, sizes.num_kv_heads, *own.shape[-2:])
        self._shards[0].of_kv(whole).copy_(own)
        for shard, reply in zip(self._shards[1:], replies, strict=True):
            (share := shard.of_kv(whole)).copy_(from_bytes(reply.kv, own.dtype, share.shape[1:]))
        return whole

    def page_in(self, blocks: int) -> None:
        self._worker_group.together(messages.PageIn(blocks), lambda: self._worker.page_in(blocks))

    def check(self) -> None:
        self._worker_group.check()

    def forget_steps(self) -> None:
        if self._unfinished:
            self._worker_group.fail("The engine was reset in a step that its workers had begun. Start another.")

    def _as_message(self, step: WorkerStep) -> messages.Compute:
        copies = [
            (
                self._numbers.setdefault(own.offloaded_kv, next(self._next_numbers)),
                own.outward,
                own.first_block,
                own.block_ids,
            )
            for own in step.copies
        ]
        return messages.Compute(
            shape=step.shape,
            inputs=as_bytes(torch.as_tensor(step.inputs)),
            copies=copies,
            parked=list(self._numbers.values()) if copies else [],
            arrivals=[],
            **{name: getattr(step, name) for name in messages.AS_THEY_ARE},
        )
