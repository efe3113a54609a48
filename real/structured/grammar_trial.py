"""A process that tries each new grammar in a fork of itself, where running for ever or crashing harms nothing.

Its standard input is a socket, on which it gets the vocabulary, and then another socket for each grammar. The fork
reads the grammar and its limits from that, and writes there whatever xgrammar warns of, and a last line of JSON.
"""

import faulthandler
import json
import os
import pickle
import random
import re
import resource
import signal
import socket
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import xgrammar

from testbed.errors import InputError
from testbed.real.structured.matching import Grammar, GrammarConstraint, Vocabulary
from testbed.real.structured.schemas import SchemaRewriter

_NICENESS = 5
_TOKENS_TRIED = 16
# For a fork that is stuck, and so uses no processor time.
_MAX_WALL_S = 120
# Less than any thread has, so that what compiles here cannot overflow the stack of the one that compiles it again.
_STACK_BYTES = 1 << 20


def main() -> None:
    os.nice(_NICENESS)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    # The threads that libraries have started are idle, and a fork has no use for them.
    warnings.simplefilter("ignore")
    with socket.socket(fileno=sys.stdin.fileno()) as control:
        vocabulary = None
        while descriptors := socket.recv_fds(control, 1, 1)[1]:
            with socket.socket(fileno=descriptors[0]) as job:
                if vocabulary is None:
                    vocabulary = Vocabulary(*pickle.load(job.makefile("rb")))
                elif not os.fork():
                    try:
                        _answer(job, vocabulary)
                    finally:
                        os._exit(0)


def _answer(job: socket.socket, vocabulary: Vocabulary) -> None:
    os.dup2(job.fileno(), sys.stderr.fileno())
    # xgrammar's bindings would print a stack trace, which can deadlock after a crash.
    signal.signal(signal.SIGSEGV, signal.SIG_DFL)
    faulthandler.enable()
    text, most_s, most_bytes = json.load(job.makefile("rb"))
    _limit_resources(most_s, most_bytes)
    verdict: dict[str, Any]
    try:
        shape = json.loads(text, parse_int=_int64)
        schemas = _tighten(shape)
        verdict = {"structural_tag": json.dumps({"type": "structural_tag", "format": shape})}
        verdict |= {"holds_json": bool(schemas), "bounds_a_string": any(own.bounds_a_string for own in schemas)}
        _try_out(vocabulary.compile(**verdict))
    except InputError as error:
        verdict = {"refusal": str(error)}
    except RecursionError:
        verdict = {"refusal": "The schema is nested too deeply, or refers to itself with nothing in between."}
    # xgrammar and the validator raise errors of many kinds.
    except Exception as error:
        too_large = isinstance(error, MemoryError) or "bad_alloc" in str(error)
        verdict = {"error": f"it takes over {most_bytes >> 20:,} MiB" if too_large else str(error)}
    job.sendall(b"\n" + json.dumps(verdict).encode())


def _limit_resources(most_s: float, most_bytes: int) -> None:
    """The time is the processor's, so that a busy machine refuses no more than an idle one."""
    signal.setitimer(signal.ITIMER_PROF, most_s)
    signal.alarm(_MAX_WALL_S)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_STACK, (_STACK_BYTES, _STACK_BYTES))
    # Only Linux has this file, and keeps to the limit.
    with suppress(OSError, ValueError):
        size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + most_bytes
        resource.setrlimit(resource.RLIMIT_AS, (size, size))


def _int64(digits: str) -> int:
    if not -(2**63) <= (number := int(digits)) < 2**63:
        raise InputError(f"The schema's integer {digits[:40]} has more than 64 bits, which a grammar cannot hold.")
    return number


def _tighten(shape: dict[str, Any]) -> list[SchemaRewriter]:
    """Rewrites every schema in it."""
    if shape["type"] == "json_schema":
        tightener = SchemaRewriter(shape["json_schema"], _fit_pattern)
        shape["json_schema"] = tightener.tightened()
        # A structural tag cannot ask for no white space at all.
        if shape.pop("compact"):
            rules = xgrammar.Grammar.from_json_schema(shape["json_schema"], any_whitespace=False, separators=(",", ":"))
            shape.clear()
            shape.update(type="grammar", grammar=str(rules))
        return [tightener]
    parts = [*shape.get("elements", ()), *shape.get("tags", ()), *filter(None, [shape.get("content")])]
    return [own for part in parts for own in _tighten(part)]


def _fit_pattern(given: str) -> str:
    """xgrammar has two ways to compile one. Only that for ASCII patterns knows what a JSON string cannot hold."""
    pattern = re.sub("[\x80-\uffff]", lambda found: f"\\u{ord(found[0]):04x}", given)
    if "json_string=true" not in str(xgrammar.Grammar.from_json_schema({"type": "string", "pattern": pattern})):
        raise InputError(
            f"The schema's pattern {given[:80]} cannot be enforced. It must not need a character that JSON must "
            "escape, or name one above U+FFFF."
        )
    return pattern


def _try_out(grammar: Grammar) -> None:
    """A few random tokens show a grammar that allows nothing, or that is slow from its start."""
    token_ids: list[int] = []
    constraint, chance = GrammarConstraint(grammar, token_ids), random.Random(0)
    for _ in range(_TOKENS_TRIED):
        mask = constraint.allowed()
        if constraint.fault:
            raise InputError(constraint.fault)
        token_ids.append(int(chance.choice(np.unpackbits(mask.view(np.uint8), bitorder="little").nonzero()[0])))


if __name__ == "__main__":
    main()
