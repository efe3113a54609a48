"""The engine's hold on its other ranks: one connection to each, which carries orders and tells of its death.

Local ones are socket pairs, so they have no file and no shared memory to leave behind.
"""

import os
import queue
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import wait
from typing import Self, TypeVar

import torch
from torch import distributed

from testbed.config.settings import Settings, definitions, json_value
from testbed.errors import EngineError, InputError
from testbed.real.parallel import messages
from testbed.real.parallel.mesh import TIMEOUT, Mesh
from testbed.real.parallel.placement import place_here, place_on_ray
from testbed.real.worker.device import Device

Result = TypeVar("Result")
# When a collective breaks, the cause is known within this time.
_CAUSE_S = 3


class WorkerGroup:
    """Entering it starts the ranks loading. Once one fails, all are ended, and everything here raises that failure."""

    def __init__(self, settings: Settings, first: Device) -> None:
        self._settings, self.device = settings, first
        self._mesh: Mesh | None = None
        self._failure: tuple[type[Exception], str] | None = None
        self._failed = threading.Event()
        self._failing, self._writing, self._asking = (threading.Lock() for _ in range(3))

    def __enter__(self) -> Self:
        settings = self._settings
        count = settings.devices_per_replica
        with ExitStack() as stack:
            # Readable once it has failed.
            self.alarm, self._ringer = map(stack.enter_context, socket.socketpair())
            self._host, posts, self._connections = (
                place_on_ray(settings.ray_address or "auto", count, self.device, stack)
                if settings.distributed_executor_backend == "ray"
                else place_here(count, self.device, stack)
            )
            self._replies = [queue.SimpleQueue[messages.Done | None]() for _ in self._connections]
            for connection in self._connections:
                stack.callback(connection.close)
            (watcher := threading.Thread(target=self._watch, daemon=True)).start()
            stack.callback(lambda: None if watcher is threading.current_thread() else watcher.join())
            stack.callback(self.fail, "The engine is closed.")
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(posts[0].threads)
            self.device = Device.named(posts[0].device)
            names = {name for name, _, flag in definitions() if flag.group in ("Deployment", "Engine")} | {"seed"}
            values = {name: json_value(getattr(settings, name)) for name in settings.model_fields_set & names}
            self.tell([messages.encode(messages.LoadModel(rank, values, *posts[rank])) for rank in range(1, count)])
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def __len__(self) -> int:
        return len(self._connections)

    def join(self, mesh: Mesh) -> None:
        """Waits until all have loaded, since a rank that is gone would be waited for in vain."""
        self._collect()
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
        self.together(messages.Join(self._host, port), lambda: mesh.join(store, self._host))

    def tell(self, encoded: Sequence[bytes]) -> None:
        """Gives each rank its message."""
        with self._writing, self.in_step():
            for connection, message in zip(self._connections, encoded, strict=True):
                connection.send_bytes(message)

    def together(self, order: messages.ToRank, own: Callable[[], Result]) -> tuple[Result, list[messages.Done]]:
        """All obey, and this process does its `own` part meanwhile."""
        with self._asking, self.in_step():
            self.tell([messages.encode(order)] * len(self))
            return own(), self._collect()

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """Goes around work that the ranks share. If it is cut short they are out of step for good."""
        self.check()
        try:
            yield
        except (RuntimeError, OSError) as error:
            if not self._failed.wait(_CAUSE_S):
                self.fail(f"The engine's own part failed: {error}")
            self.check()
        except BaseException:
            self.fail("The engine was interrupted in a step that its workers share. Start another.")
            raise

    def check(self) -> None:
        if self._failure:
            raise self._failure[0](self._failure[1])

    def fail(self, why: str, kind: type[Exception] = EngineError) -> None:
        """From any thread. Only the first cause is kept."""
        with self._failing:
            if self._failure:
                return
            self._failure = kind, why
            for connection, replies in zip(self._connections, self._replies, strict=True):
                with suppress(OSError), socket.socket(fileno=os.dup(connection.fileno())) as own:
                    own.shutdown(socket.SHUT_RDWR)
                replies.put(None)
            self._ringer.send(b".")
            self._failed.set()
        if self._mesh:
            self._mesh.abort()

    def _collect(self) -> list[messages.Done]:
        replies = [own.get() for own in self._replies]
        self.check()
        return [own for own in replies if own]

    def _watch(self) -> None:
        """The neighbours of a rank that dies fail too, so a death counts before a complaint."""
        while not self._failure:
            ready, complaints = wait(self._connections), []
            for index, connection in enumerate(self._connections):
                try:
                    reply = messages.decode_reply(connection.recv_bytes()) if connection in ready else None
                except (EOFError, OSError):
                    self.fail(f"Worker {index + 1} has died.")
                    return
                if isinstance(reply, messages.RankFailed):
                    complaints.append((index + 1, reply))
                elif reply:
                    self._replies[index].put(reply)
            for rank, own in complaints:
                why = own.message if own.bad_input else f"Worker {rank} has failed. {own.message}"
                self.fail(why, InputError if own.bad_input else EngineError)
