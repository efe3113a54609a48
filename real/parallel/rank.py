"""The process of any rank but 0. It does as it is told, and ends the moment its connection does."""

import os
import queue
import signal
import sys
import threading
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection

import torch
from torch import distributed

from testbed.config.settings import Settings
from testbed.errors import InputError
from testbed.policy.core.output import SwapCopy
from testbed.policy.request import OffloadedKV
from testbed.real.models.loader import find_model
from testbed.real.models.shard import Shard
from testbed.real.parallel import messages
from testbed.real.parallel.mesh import LOOPBACK, TIMEOUT
from testbed.real.runner.inputs import InputShape
from testbed.real.worker.device import Device
from testbed.real.worker.executor import IncomingKV, WorkerStep
from testbed.real.worker.loaded_model import LoadedModel
from testbed.real.worker.transfers import as_bytes, from_bytes


class Rank:
    def __init__(self, connection: Connection, host: str) -> None:
        """`host` is its own address."""
        self._connection, self._host = connection, host
        self._orders: queue.SimpleQueue[messages.ToRank] = queue.SimpleQueue()
        self._parked: dict[int, OffloadedKV] = {}

    def run(self) -> None:
        threading.Thread(target=self._listen, daemon=True).start()
        try:
            while True:
                if isinstance(order := self._orders.get(), messages.Compute):
                    with torch.inference_mode():
                        self._worker.compute(self._step(order))
                else:
                    self._connection.send_bytes(messages.encode(self._obey(order) or messages.Done()))
        except Exception as error:
            bad_input = isinstance(error, InputError)
            text = str(error) if bad_input else "".join(traceback.format_exception(error))
            with suppress(OSError):
                self._connection.send_bytes(messages.encode(messages.RankFailed(text, bad_input)))
        finally:
            os._exit(1)

    def _listen(self) -> None:
        """It never waits for a step, so the engine can always write, and blocks can be read while one is stalled."""
        try:
            while True:
                if isinstance(order := messages.decode_order(self._connection.recv_bytes()), messages.Read):
                    kv = as_bytes(self._worker.read_blocks(order.block_ids))
                    self._connection.send_bytes(messages.encode(messages.Done(kv=kv)))
                else:
                    self._orders.put(order)
        finally:
            os._exit(0)

    def _obey(self, order: messages.ToRank) -> messages.Done | None:
        match order:
            case messages.LoadModel(rank, values, device, threads):
                torch.set_num_threads(threads)
                config, folder = find_model(settings := Settings(**values))
                self._loaded_model = LoadedModel(
                    settings, Device.named(device), Shard.of(config, settings, rank), folder
                )
            case messages.Join(host, port):
                assert self._loaded_model.mesh
                self._loaded_model.mesh.join(distributed.TCPStore(host, port, timeout=TIMEOUT), self._host)
            case messages.ProfileMemory(budget, seqs, drafts):
                return messages.Done(self._loaded_model.blocks_that_fit(budget, seqs, drafts))
            case messages.Build(config):
                self._worker = self._loaded_model.new_worker(config)
            case messages.PageIn(blocks):
                self._worker.page_in(blocks)
            case messages.Vacate():
                del self._worker
                self._loaded_model.offload_weights()
        return None

    def _step(self, told: messages.Compute) -> WorkerStep:
        if told.copies:
            self._parked = {number: self._parked.get(number) or OffloadedKV(0) for number in told.parked}
        copies = [SwapCopy(self._parked[number], outward, 0, first, ids) for number, outward, first, ids in told.copies]
        kv = self._worker.kv
        arrivals = [IncomingKV(ids, from_bytes(data, kv.dtype, kv[:, :, 0].shape)) for ids, data in told.arrivals]
        inputs = torch.frombuffer(told.inputs, dtype=torch.int32)
        return WorkerStep(
            shape=InputShape(*told.shape),
            inputs=inputs.pin_memory() if kv.is_cuda else inputs,
            copies=copies,
            arrivals=arrivals,
            **{name: getattr(told, name) for name in messages.AS_THEY_ARE},
        )


if __name__ == "__main__":
    # An engine core ignores it, and that is inherited.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    Rank(Connection(int(sys.argv[1])), LOOPBACK).run()
