"""The process of any rank but 0. It runs the engine's commands, and ends the moment its connection does."""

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
from testbed.real.worker.contention import controller_for
from testbed.real.worker.device import Device
from testbed.real.worker.executor import IncomingKV, WorkerStep
from testbed.real.worker.loaded_model import LoadedModel
from testbed.real.worker.threads import using_threads
from testbed.real.worker.transfers import as_bytes, from_bytes


class Rank:
    """Runs one worker for the engine at the other end of `connection`. `host` is this machine's address."""

    def __init__(self, connection: Connection, host: str) -> None:
        self._connection = connection
        self._host = host
        self._commands: queue.SimpleQueue[messages.Command] = queue.SimpleQueue()
        self._offloaded: dict[int, OffloadedKV] = {}

    def run(self) -> None:
        """Runs commands until one fails or the connection closes, and then exits the process."""
        threading.Thread(target=self._listen, daemon=True).start()
        try:
            while True:
                command = self._commands.get()
                if isinstance(command, messages.ExecuteStep):
                    self._compute(command)
                else:
                    self._reply(self._handle(command))
        except Exception as error:
            bad_input = isinstance(error, InputError)
            text = str(error) if bad_input else "".join(traceback.format_exception(error))
            with suppress(OSError):
                self._reply(messages.RankFailed(text, bad_input))
        finally:
            os._exit(1)

    @torch.inference_mode()
    def _compute(self, message: messages.ExecuteStep) -> None:
        step = self._as_step(message)
        with self._threads.step(), using_threads(self._threads.threads_for(step.shape.tokens)):
            self._worker.compute(step)

    def _listen(self) -> None:
        """Queues commands without waiting for any step, so the engine can always write, and can always read blocks."""
        try:
            while True:
                command = messages.decode_command(self._connection.recv_bytes())
                if isinstance(command, messages.ReadBlocks):
                    kv = as_bytes(self._worker.read_blocks(command.block_ids))
                    self._reply(messages.Done(kv=kv))
                else:
                    self._commands.put(command)
        finally:
            os._exit(0)

    def _reply(self, reply: messages.Done | messages.RankFailed) -> None:
        self._connection.send_bytes(messages.encode(reply))

    def _handle(self, command: messages.Command) -> messages.Done:
        match command:
            case messages.LoadModel(rank, values, device, threads):
                torch.set_num_threads(threads)
                settings = Settings(**values)
                config, folder = find_model(settings)
                shard = Shard.of(config, settings, rank)
                self._loaded_model = LoadedModel(settings, Device.named(device), shard, folder)
                self._threads = controller_for(self._loaded_model.model, settings, threads)
            case messages.JoinGroups(host, port):
                assert self._loaded_model.mesh
                self._loaded_model.mesh.join(distributed.TCPStore(host, port, timeout=TIMEOUT), self._host)
            case messages.ProfileMemory(budget, seqs, drafts):
                return messages.Done(self._loaded_model.blocks_that_fit(budget, seqs, drafts))
            case messages.BuildWorker(config):
                self._worker = self._loaded_model.new_worker(config)
            case messages.PageIn(blocks):
                self._worker.page_in(blocks)
            case messages.OffloadWeights():
                del self._worker
                self._loaded_model.offload_weights()
        return messages.Done()

    def _as_step(self, message: messages.ExecuteStep) -> WorkerStep:
        if message.copies:
            # This also drops the KV of requests that will never be swapped in.
            self._offloaded = {number: self._offloaded.get(number) or OffloadedKV(0) for number in message.offloaded}
        copies = [
            SwapCopy(self._offloaded[copy.number], copy.outward, 0, copy.first_block, copy.block_ids)
            for copy in message.copies
        ]
        kv = self._worker.kv
        arrivals = []
        for ids, data in message.arrivals:
            block_shape = (len(kv), *kv[0][:, 0].shape)
            arrivals.append(IncomingKV(ids, from_bytes(data, kv[0].dtype, block_shape)))
        inputs = torch.frombuffer(message.inputs, dtype=torch.int32)
        return WorkerStep(
            shape=InputShape(*message.shape),
            inputs=inputs.pin_memory() if self._worker.device.type == "cuda" else inputs,
            copies=copies,
            arrivals=arrivals,
            **{name: getattr(message, name) for name in messages.UNCONVERTED_FIELDS},
        )


if __name__ == "__main__":
    # An engine core ignores it, and that is inherited.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    Rank(Connection(int(sys.argv[1])), LOOPBACK).run()
