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

MAX_COMPILE_S = 5
MAX_COMPILE_BYTES = 1 << 30
_MAX_CONCURRENT_COMPILES = 8
_MAX_CACHE_BYTES = 512 << 20
_MAX_CACHE_ENTRIES = 1024
_LOG_PREFIX = re.compile(r"\[[\d:]+\] \S+:\d+: (Warning: )?(Check failed: .*? is false: )?")


class GrammarManager:
    """Compiles and caches one engine's grammars. A model with no tokenizer gets the stand-in, as in the server."""

    def __init__(self, engine: Engine, tokenizer_name: str | None = None) -> None:
        config = engine.model.config
        self._vocab_size = config.vocab_size
        self._tokenizer_name = tokenizer_name or engine.folder
        self._eos_token_ids = [token for token in config.eos_token_ids if token < config.vocab_size]
        self._threads = ThreadPoolExecutor(_MAX_CONCURRENT_COMPILES, "grammar")
        # It holds refusals too. The most recently used comes last.
        self._cache: dict[str, Future[Grammar]] = {}
        self._bytes_by_text: dict[str, int] = {}
        self._start_lock = threading.Lock()
        self._trial_process: _TrialProcess | None = None
        self._vocabulary: Vocabulary | None = None

    def compile(self, text: str) -> "Future[Grammar]":
        """Starts compiling what `grammar_text` gave, and returns at once. The future's error is an `InputError`."""
        future = self._cache.pop(text, None)
        if future is None or (future.done() and isinstance(future.exception(), _TransientError)):
            self._evict()
            future = self._threads.submit(self._compile, text)
        self._cache[text] = future
        return future

    def compile_params(self, params: StructuredOutputsParams) -> "Future[Grammar]":
        return self.compile(grammar_text(params.format()))

    def _evict(self) -> None:
        """Drops the least recently used grammars, until there is room for one more."""
        finished = [text for text, future in self._cache.items() if future.done()]
        for text in finished:
            # A copy, since the compiling threads add to it.
            cached_bytes = sum(self._bytes_by_text.copy().values())
            if len(self._cache) < _MAX_CACHE_ENTRIES and cached_bytes < _MAX_CACHE_BYTES:
                return
            del self._cache[text]
            self._bytes_by_text.pop(text, None)

    def _compile(self, text: str) -> "Grammar":
        try:
            process, vocabulary = self._ensure_started()
            arguments = process.try_grammar(text)
        except OSError as error:
            raise _TransientError(f"The grammar compiler could not be run: {error}. Try again.") from None
        grammar = vocabulary.compile(**arguments)
        self._bytes_by_text[text] = grammar.compiled.memory_size_bytes
        return grammar

    def _ensure_started(self) -> tuple["_TrialProcess", "Vocabulary"]:
        """Starts the trial process if none is running, and reads the vocabulary if that has not been done."""
        require("Structured output", "xgrammar", "jsonschema", extra="real")
        if not self._eos_token_ids:
            raise InputError("Structured output needs an end-of-sequence token, and this model's config names none.")
        with self._start_lock:
            if self._trial_process is None or self._vocabulary is None or self._trial_process.has_ended:
                # Its imports take seconds, which pass while this process reads the vocabulary.
                process = _TrialProcess()
                self._vocabulary = self._vocabulary or self._read_vocabulary()
                process.send(pickle.dumps((self._vocabulary.token_bytes, self._vocabulary.eos_token_ids)))
                self._trial_process = process
            return self._trial_process, self._vocabulary

    def _read_vocabulary(self) -> "Vocabulary":
        from testbed.real.structured.matching import Vocabulary

        tokenizer = find_tokenizer(str(self._tokenizer_name)) if self._tokenizer_name else None
        if tokenizer is None:
            tokenizer = stand_in_tokenizer(self._vocab_size)
        return Vocabulary.from_tokenizer(tokenizer, self._vocab_size, self._eos_token_ids)


def constraint_for(grammar: "Grammar", state: RequestState) -> "GrammarConstraint":
    """Returns a constraint for an answer that has no token yet."""
    from testbed.real.structured.matching import GrammarConstraint

    return GrammarConstraint(grammar, state.token_ids, state.params.is_greedy)


def constrainer(engine: Engine, structured_outputs: object) -> Callable[[RequestState], "GrammarConstraint"]:
    """Compiles that setting now, and returns a function that makes a request's constraint. Raises `InputError`."""
    grammar = GrammarManager(engine).compile_params(StructuredOutputsParams.of(structured_outputs)).result()
    return partial(constraint_for, grammar)


def grammar_error(state: RequestState) -> str | None:
    """Returns why an answer could not keep to its grammar, if it could not."""
    return getattr(state.constraint, "error", None)


class _TransientError(InputError):
    """A failure that the grammar did not cause, and that is therefore not cached."""


class _TrialProcess:
    """The process of `grammar_trial`. It ends with this object, or with this process."""

    def __init__(self) -> None:
        self._control, child_end = socket.socketpair()
        with child_end:
            self._process = subprocess.Popen(
                python_command("testbed.real.structured.grammar_trial"),
                stdin=child_end.fileno(),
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
        """Sends a job on a new socket. Returns what was written back, once the other end has closed."""
        parent_end, child_end = socket.socketpair()
        with parent_end, parent_end.makefile("rb") as answer:
            with child_end:
                socket.send_fds(self._control, [b"."], [child_end.fileno()])
            parent_end.sendall(job)
            parent_end.shutdown(socket.SHUT_WR)
            return answer.read().decode(errors="replace")

    def try_grammar(self, text: str) -> dict[str, Any]:
        """Compiles a grammar there, and returns the arguments for `Vocabulary.compile`. Raises `InputError`."""
        began_s = time.monotonic()
        answer = self.send(json.dumps([text, MAX_COMPILE_S, MAX_COMPILE_BYTES]).encode())
        log, _, last_line = answer.rpartition("\n")
        has_verdict = last_line.endswith("}")
        # Out of memory, it may die without a word, as it does when its time is up. It has one thread.
        is_early = time.monotonic() - began_s < MAX_COMPILE_S
        if "Fatal Python error" in answer or (is_early and not has_verdict):
            raise InputError("The schema or grammar is too large or too deep: the compiler crashed on it. Simplify it.")
        if not has_verdict:
            raise InputError(f"The schema or grammar takes over {MAX_COMPILE_S} s to compile. Simplify it.")
        verdict = json.loads(last_line)
        if "refusal" in verdict:
            raise InputError(verdict["refusal"])
        if "error" in verdict:
            raise InputError(f"The schema or grammar does not compile: {_clean_message(verdict['error'])}.")
        warnings = [line for line in log.splitlines() if "Warning: " in line]
        if warnings:
            raise InputError(f"The schema or grammar cannot be enforced. xgrammar says: {_clean_message(warnings[0])}.")
        return dict(verdict)


def _clean_message(message: str) -> str:
    """Shortens one of xgrammar's messages, which begin with the time and a line of its source."""
    return " ".join(_LOG_PREFIX.sub("", message[:1000]).split())[:300].rstrip(".")


def _stop(process: subprocess.Popen[bytes], control: socket.socket) -> None:
    control.close()
    process.kill()
    process.wait()
