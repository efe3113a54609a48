"""Starts an engine core's process: it connects the sockets, builds the engine, and reports why it failed."""

import pickle
import signal
import sys
import traceback

import msgspec
import zmq

from testbed.errors import EngineError, InputError, PolicyError
from testbed.serving.server.engine.core import EngineCoreProc
from testbed.serving.server.engine.messages import (
    EngineCoreFailed,
    FromCore,
)

# How long the process waits, as it ends, for its last message to be sent.
_LINGER_MS = 2000


def run_core(input_address: str, output_address: str) -> None:
    """Runs an engine core until its standard input closes.

    That is a pipe from its parent, which first sends the function that makes the engine.
    """
    # A signal to the whole process group must not end the core while the front end drains.
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, signal.SIG_IGN)
    with zmq.Context() as context, context.socket(zmq.PULL) as input_socket, context.socket(zmq.PUSH) as output_socket:
        output_socket.sndhwm = 0
        output_socket.linger = _LINGER_MS
        input_socket.connect(input_address)
        output_socket.connect(output_address)
        encode = msgspec.msgpack.Encoder().encode

        def send(message: FromCore) -> None:
            output_socket.send(encode(message))

        try:
            make_engine = pickle.load(sys.stdin.buffer)
            EngineCoreProc(make_engine(), input_socket, send).run_busy_loop()
        except InputError as error:
            send(EngineCoreFailed(str(error), "input"))
        except PolicyError as error:
            send(EngineCoreFailed(str(error), "policy"))
        except EngineError as error:
            send(EngineCoreFailed(str(error)))
        except Exception as error:
            traceback.print_exc()
            send(EngineCoreFailed(repr(error)))


if __name__ == "__main__":
    run_core(*sys.argv[1:])
