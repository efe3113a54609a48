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
        while job := _receive_job(control):
            with job:
                if vocabulary is None:
                    vocabulary = Vocabulary(*pickle.load(job.makefile("rb")))
                elif os.fork() == 0:
                    try:
                        _run_job(job, vocabulary)
                    finally:
                        os._exit(0)


def _receive_job(control: socket.socket) -> socket.socket | None:
    """Waits for the next job's socket. Returns None once the engine has gone."""
    _, descriptors, _, _ = socket.recv_fds(control, 1, 1)
    return socket.socket(fileno=descriptors[0]) if descriptors else None


def _run_job(job: socket.socket, vocabulary: Vocabulary) -> None:
    """Tries one grammar in this fork, and writes the verdict."""
    os.dup2(job.fileno(), sys.stderr.fileno())
    # xgrammar's bindings would print a stack trace, which can deadlock after a crash.
    signal.signal(signal.SIGSEGV, signal.SIG_DFL)
    faulthandler.enable()
    text, max_cpu_s, max_bytes = json.load(job.makefile("rb"))
    _limit_resources(max_cpu_s, max_bytes)
    verdict: dict[str, Any]
    try:
        tag_format = json.loads(text, parse_int=_parse_int64)
        rewriters = _rewrite_schemas(tag_format)
        verdict = {
            "structural_tag": json.dumps({"type": "structural_tag", "format": tag_format}),
            "holds_json": bool(rewriters),
            "bounds_a_string": any(rewriter.bounds_a_string for rewriter in rewriters),
        }
        _sample_tokens(vocabulary.compile(**verdict))
    except InputError as error:
        verdict = {"refusal": str(error)}
    except RecursionError:
        verdict = {"refusal": "The schema is nested too deeply, or refers to itself with nothing in between."}
    # xgrammar and the validator raise errors of many kinds.
    except Exception as error:
        too_large = isinstance(error, MemoryError) or "bad_alloc" in str(error)
        verdict = {"error": f"it takes over {max_bytes >> 20:,} MiB" if too_large else str(error)}
    job.sendall(b"\n" + json.dumps(verdict).encode())


def _limit_resources(max_cpu_s: float, max_bytes: int) -> None:
    """Limits this fork. It counts processor time, so that a busy machine refuses no more than an idle one."""
    signal.setitimer(signal.ITIMER_PROF, max_cpu_s)
    signal.alarm(_MAX_WALL_S)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_STACK, (_STACK_BYTES, _STACK_BYTES))
    # Only Linux has this file, and keeps to the limit.
    with suppress(OSError, ValueError):
        used_pages = int(Path("/proc/self/statm").read_text().split()[0])
        limit_bytes = used_pages * resource.getpagesize() + max_bytes
        resource.setrlimit(resource.RLIMIT_AS, (limit_bytes, limit_bytes))


def _parse_int64(digits: str) -> int:
    number = int(digits)
    if not -(2**63) <= number < 2**63:
        raise InputError(f"The schema's integer {digits[:40]} has more than 64 bits, which a grammar cannot hold.")
    return number


def _rewrite_schemas(tag_format: dict[str, Any]) -> list[SchemaRewriter]:
    """Rewrites every JSON Schema in a structural tag's format, in place. Returns the rewriter of each."""
    if tag_format["type"] != "json_schema":
        children = [*tag_format.get("elements", ()), *tag_format.get("tags", ())]
        if content := tag_format.get("content"):
            children.append(content)
        return [rewriter for child in children for rewriter in _rewrite_schemas(child)]
    rewriter = SchemaRewriter(tag_format["json_schema"], _rewrite_pattern)
    schema = tag_format["json_schema"] = rewriter.rewrite()
    # A structural tag cannot ask for no white space at all.
    if tag_format.pop("compact"):
        rules = xgrammar.Grammar.from_json_schema(schema, any_whitespace=False, separators=(",", ":"))
        tag_format.clear()
        tag_format.update(type="grammar", grammar=str(rules))
    return [rewriter]


def _rewrite_pattern(given: str) -> str:
    """Spells a pattern in ASCII. Of xgrammar's two compilers, only that one knows what a JSON string cannot hold."""
    pattern = re.sub("[\x80-\uffff]", lambda found: f"\\u{ord(found[0]):04x}", given)
    if "json_string=true" not in str(xgrammar.Grammar.from_json_schema({"type": "string", "pattern": pattern})):
        raise InputError(
            f"The schema's pattern {given[:80]} cannot be enforced. It must not need a character that JSON must "
            "escape, or name one above U+FFFF."
        )
    return pattern


def _sample_tokens(grammar: Grammar) -> None:
    """Generates a few random tokens, which show a grammar that allows nothing, or that is slow from its start."""
    token_ids: list[int] = []
    constraint = GrammarConstraint(grammar, token_ids)
    rng = random.Random(0)
    for _ in range(_TOKENS_TRIED):
        mask = constraint.allowed()
        if constraint.error:
            raise InputError(constraint.error)
        allowed_ids = np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))
        token_ids.append(int(rng.choice(allowed_ids)))


if __name__ == "__main__":
    main()
