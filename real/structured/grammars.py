"""Compiles grammars beside the step loop. Nothing is started or imported until the first is asked for.

Each is tried in another process first, under limits. Then a thread compiles it again here, which is quicker than
passing the result across, and holds no lock that a step needs.
"""

import json
import pickle
import re
import socket
import subprocess
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any

from testbed.errors import InputError
from testbed.real.engine import Engine
from testbed.real.output_processor import RequestState
from testbed.serving.extra import require
from testbed.serving.processes import python_command, python_environment
from testbed.serving.structured import StructuredOutputsParams, grammar_text
from testbed.serving.tokenizer import find_tokenizer, stand_in_tokenizer

if TYPE_CHECKING:
    from testbed.real.structured.matching import Grammar, GrammarConstraint, Vocabulary

COMPILING_S = 5
COMPILING_BYTES = 1 << 30
_AT_ONCE = 8
_CACHE_BYTES = 512 << 20
_CACHE_ENTRIES = 1024
_LOG_PREFIX = re.compile(r"\[[\d:]+\] \S+:\d+: (Warning: )?(Check failed: .*? is false: )?")


class Grammars:
    def __init__(self, engine: Engine, tokenizer_name: str | None = None) -> None:
        """A model with no tokenizer gets the stand-in, as it does in the server."""
        config = engine.model.config
        self._vocab_size, self._tokenizer_name = config.vocab_size, tokenizer_name or engine.folder
        self._end_ids = [token for token in config.eos_token_ids if token < config.vocab_size]
        self._threads = ThreadPoolExecutor(_AT_ONCE, "grammar")
        # Refusals too, and the last used last.
        self._cache: dict[str, Future[Grammar]] = {}
        self._sizes: dict[str, int] = {}
        self._starting = threading.Lock()
        self._trials: _Trials | None = None
        self._vocabulary: Vocabulary | None = None

    def compile(self, text: str) -> "Future[Grammar]":
        """Takes what `grammar_text` gave, and returns at once. The future's error is an `InputError`."""
        future = self._cache.pop(text, None)
        if future is None or (future.done() and isinstance(future.exception(), _UnluckyError)):
            self._make_room()
            future = self._threads.submit(self._compile, text)
        self._cache[text] = future
        return future

    def compile_params(self, params: StructuredOutputsParams) -> "Future[Grammar]":
        return self.compile(grammar_text(params.format()))

    def _make_room(self) -> None:
        for text in [text for text, future in self._cache.items() if future.done()]:
            if len(self._cache) < _CACHE_ENTRIES and sum(self._sizes.copy().values()) < _CACHE_BYTES:
                return
            del self._cache[text]
            self._sizes.pop(text, None)

    def _compile(self, text: str) -> "Grammar":
        try:
            trials, vocabulary = self._started()
            verdict = trials.verdict(text)
        except OSError as error:
            raise _UnluckyError(f"The grammar compiler could not be run: {error}. Try again.") from None
        grammar = vocabulary.compile(**verdict)
        self._sizes[text] = grammar.compiled.memory_size_bytes
        return grammar

    def _started(self) -> tuple["_Trials", "Vocabulary"]:
        require("Structured output", "xgrammar", "jsonschema", extra="real")
        if not self._end_ids:
            raise InputError("Structured output needs an end-of-sequence token, and this model's config names none.")
        with self._starting:
            if self._trials is None or self._vocabulary is None or self._trials.has_ended:
                # Its imports take seconds, which pass while this process makes its own.
                trials = _Trials()
                self._vocabulary = self._vocabulary or self._read_vocabulary()
                trials.send(pickle.dumps((self._vocabulary.pieces, self._vocabulary.end_ids)))
                self._trials = trials
            return self._trials, self._vocabulary

    def _read_vocabulary(self) -> "Vocabulary":
        from testbed.real.structured.matching import Vocabulary

        tokenizer = find_tokenizer(str(self._tokenizer_name)) if self._tokenizer_name else None
        if tokenizer is None:
            tokenizer = stand_in_tokenizer(self._vocab_size)
        return Vocabulary.of(tokenizer, self._vocab_size, self._end_ids)


def constraint_for(grammar: "Grammar", generation: RequestState) -> "GrammarConstraint":
    """For an answer that has no token yet."""
    from testbed.real.structured.matching import GrammarConstraint

    return GrammarConstraint(grammar, generation.token_ids, generation.params.is_greedy)


def constrainer(engine: Engine, structured_outputs: object) -> Callable[[RequestState], "GrammarConstraint"]:
    """Compiles that setting now. The function makes a new `RequestState`'s constraint. Raises `InputError`."""
    grammar = Grammars(engine).compile_params(StructuredOutputsParams.of(structured_outputs)).result()
    return partial(constraint_for, grammar)


def fault_of(generation: RequestState) -> str | None:
    """Why it could not keep to its grammar, if it could not."""
    return getattr(generation.constraint, "fault", None)


class _UnluckyError(InputError):
    """The grammar is not at fault, so this is not remembered."""


class _Trials:
    """The process of `grammar_trial`. It ends with this object, or with this process."""

    def __init__(self) -> None:
        self._control, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                python_command("testbed.real.structured.grammar_trial"),
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=python_environment(),
                # So that Ctrl-C does not reach it while a server drains.
                start_new_session=True,
            )
        weakref.finalize(self, _stop, self._process, self._control)

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def send(self, job: bytes) -> str:
        """Returns what was written back, once the other end has closed."""
        ours, theirs = socket.socketpair()
        with ours, ours.makefile("rb") as answer:
            with theirs:
                socket.send_fds(self._control, [b"."], [theirs.fileno()])
            ours.sendall(job)
            ours.shutdown(socket.SHUT_WR)
            return answer.read().decode(errors="replace")

    def verdict(self, text: str) -> dict[str, Any]:
        """The arguments of `Vocabulary.compile`. Raises `InputError`."""
        began_s = time.monotonic()
        log, _, last = (answer := self.send(json.dumps([text, COMPILING_S, COMPILING_BYTES]).encode())).rpartition("\n")
        # Out of memory, it may die without a word, as it does when its time is up. It has one thread.
        is_early = time.monotonic() - began_s < COMPILING_S
        if "Fatal Python error" in answer or (is_early and not last.endswith("}")):
            raise InputError("The schema or grammar is too large or too deep: the compiler crashed on it. Simplify it.")
        if not last.endswith("}"):
            raise InputError(f"The schema or grammar takes over {COMPILING_S} s to compile. Simplify it.")
        verdict = json.loads(last)
        if "refusal" in verdict:
            raise InputError(verdict["refusal"])
        if "error" in verdict:
            raise InputError(f"The schema or grammar does not compile: {_cause(verdict['error'])}.")
        if warning := next((line for line in log.splitlines() if "Warning: " in line), None):
            raise InputError(f"The schema or grammar cannot be enforced. xgrammar says: {_cause(warning)}.")
        return dict(verdict)


def _cause(message: str) -> str:
    """xgrammar begins one with the time and a line of its source."""
    return " ".join(_LOG_PREFIX.sub("", message[:1000]).split())[:300].rstrip(".")


def _stop(process: subprocess.Popen[bytes], control: socket.socket) -> None:
    control.close()
    process.kill()
    process.wait()
