"""The engine's other ranks: one connection to each, which carries commands and shows when the rank dies.

Local ones are socket pairs, so they have no file and no shared memory to leave behind.
"""

import os
import queue
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import wait
from typing import Any, NamedTuple, Self, TypeVar

from torch import distributed

from testbed.config.settings import Settings, definitions, json_value
from testbed.errors import EngineError, InputError
from testbed.real.parallel import messages
from testbed.real.parallel.mesh import TIMEOUT, Mesh
from testbed.real.parallel.placement import Placement, place_here, place_on_ray
from testbed.real.worker.device import Device

Result = TypeVar("Result")
# When a collective breaks, the cause is known within this time.
_CAUSE_TIMEOUT_S = 3


class _Failure(NamedTuple):
    error_type: type[Exception]
    message: str


class WorkerGroup:
    """The ranks from 1 on. Entering it starts them loading.

    Once one fails, all are ended, and everything here raises that failure.
    """

    def __init__(self, settings: Settings, first_device: Device, thread_budget: int) -> None:
        self._settings = settings
        self._thread_budget = thread_budget
        # Rank 0's. Ray may assign another.
        self.device = first_device
        self._mesh: Mesh | None = None
        self._failure: _Failure | None = None
        self._failed = threading.Event()
        self._failure_lock = threading.Lock()
        self._send_lock = threading.Lock()
        self._rpc_lock = threading.Lock()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            # `failure_socket` becomes readable once the group has failed.
            self.failure_socket, self._failure_sender = map(stack.enter_context, socket.socketpair())
            self._host, resources, self._connections = self._place_ranks(stack)
            # None in a queue wakes its reader after a failure.
            self._replies = [queue.SimpleQueue[messages.Done | None]() for _ in self._connections]
            for connection in self._connections:
                stack.callback(connection.close)
            monitor = threading.Thread(target=self._monitor, daemon=True)
            monitor.start()
            stack.callback(_join_unless_current, monitor)
            stack.callback(self.fail, "The engine is closed.")
            self.rank_0_threads = resources[0].threads
            self.device = Device.named(resources[0].device)
            values = _worker_settings(self._settings)
            commands = [messages.LoadModel(rank, values, *resources[rank]) for rank in range(1, len(resources))]
            self.send(list(map(messages.encode, commands)))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def __len__(self) -> int:
        return len(self._connections)

    def join(self, mesh: Mesh) -> None:
        """Joins all ranks into their process groups."""
        # First all must have loaded, since joining would wait in vain for a rank that is gone.
        self._collect_replies()
        self._mesh = mesh
        # Left to itself, the store would listen on every address.
        listener = socket.create_server((self._host, 0))
        port = listener.getsockname()[1]
        store = distributed.TCPStore(
            self._host,
            port,
            is_master=True,
            timeout=TIMEOUT,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        self.collective_rpc(messages.JoinGroups(self._host, port), lambda: mesh.join(store, self._host))

    def send(self, encoded: Sequence[bytes]) -> None:
        """Gives each rank its message."""
        with self._send_lock, self.collective():
            for connection, message in zip(self._connections, encoded, strict=True):
                connection.send_bytes(message)

    def collective_rpc(
        self, command: messages.Command, local_work: Callable[[], Result]
    ) -> tuple[Result, list[messages.Done]]:
        """Sends every rank the command, and does rank 0's part meanwhile. Returns its result, and their replies."""
        with self._rpc_lock, self.collective():
            self.send([messages.encode(command)] * len(self))
            return local_work(), self._collect_replies()

    @contextmanager
    def collective(self) -> Iterator[None]:
        """Guards work that the ranks share. If that is cut short they are out of step for good, so the group fails."""
        self.check()
        try:
            yield
        except (RuntimeError, OSError) as error:
            if not self._failed.wait(_CAUSE_TIMEOUT_S):
                self.fail(f"The engine's own part failed: {error}")
            self.check()
        except BaseException:
            self.fail("The engine was interrupted in a step that its workers share. Start another.")
            raise

    def check(self) -> None:
        """Raises the group's failure, if it has failed."""
        if self._failure:
            raise self._failure.error_type(self._failure.message)

    def fail(self, message: str, error_type: type[Exception] = EngineError) -> None:
        """Ends every rank. Any thread may call it, and only the first cause is kept."""
        with self._failure_lock:
            if self._failure:
                return
            self._failure = _Failure(error_type, message)
            for connection, replies in zip(self._connections, self._replies, strict=True):
                with suppress(OSError), socket.socket(fileno=os.dup(connection.fileno())) as duplicate:
                    duplicate.shutdown(socket.SHUT_RDWR)
                replies.put(None)
            self._failure_sender.send(b".")
            self._failed.set()
        if self._mesh:
            self._mesh.abort()

    def _place_ranks(self, stack: ExitStack) -> Placement:
        settings = self._settings
        if settings.distributed_executor_backend == "ray":
            return place_on_ray(settings.ray_address or "auto", settings.devices_per_replica, self.device, stack)
        return place_here(settings.devices_per_replica, self.device, self._thread_budget, stack)

    def _collect_replies(self) -> list[messages.Done]:
        replies = [rank_replies.get() for rank_replies in self._replies]
        self.check()
        return [reply for reply in replies if reply]

    def _monitor(self) -> None:
        """Queues the ranks' replies, until one of them fails or dies."""
        while not self._failure:
            ready = wait(self._connections)
            failures = []
            for rank, connection in enumerate(self._connections, 1):
                if connection not in ready:
                    continue
                try:
                    reply = messages.decode_reply(connection.recv_bytes())
                except (EOFError, OSError):
                    self.fail(f"Worker {rank} has died.")
                    return
                if isinstance(reply, messages.RankFailed):
                    failures.append((rank, reply))
                else:
                    self._replies[rank - 1].put(reply)
            # The neighbours of a rank that dies fail too, so their reports count only if none has died.
            for rank, failure in failures:
                if failure.bad_input:
                    self.fail(failure.message, InputError)
                else:
                    self.fail(f"Worker {rank} has failed. {failure.message}")


def _join_unless_current(thread: threading.Thread) -> None:
    # The garbage collector may close the engine from any thread.
    if thread is not threading.current_thread():
        thread.join()


def _worker_settings(settings: Settings) -> dict[str, Any]:
    """Returns the settings that were given and that a worker needs, as JSON values."""
    names = {name for name, _, flag in definitions() if flag.group in ("Deployment", "Engine")} | {"seed"}
    return {name: json_value(getattr(settings, name)) for name in settings.model_fields_set & names}
