"""Follows a script's conditions, loops and exits, to tell which of its commands can run."""

import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from testbed.interop.importers.deployments.variables import marked_names

FUNCTION = "function"
_SUBSHELL = "("
_LOOPS = ("for", "while", "until")
# By the word that closes a block, those that open it.
_OPENERS = {"fi": ("if",), "esac": ("case",), "done": _LOOPS, "}": ("{",)}
_CONSTANTS = {"true": True, ":": True, "false": False}
_ON_TEXT = {"=": operator.eq, "==": operator.eq, "!=": operator.ne}
_ON_NUMBERS: dict[str, Callable[[Any, Any], bool]] = {
    f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}
# After `exec`, such a word belongs to a redirection, as in `exec 200>lock`.
_DESCRIPTOR = re.compile(r"[0-9]+|\{\w+\}")


class _Outcome(NamedTuple):
    """How a command may end. One that never runs, or never returns, does neither."""

    succeeds: bool = False
    fails: bool = False


_NEVER = _Outcome()


@dataclass
class _Chain:
    """Commands that `&&`, `||` and `|` join."""

    # Whether its first command can run, and whether its next one can.
    starts: bool
    runs: bool
    # How it may have ended so far, on the paths that skip its next command.
    skipping: _Outcome = _NEVER
    is_piped: bool = False
    is_negated: bool = False


@dataclass
class Block:
    """A condition, a loop, a group, a subshell or a function's call that is open."""

    opener: str
    # The one that it is a command of.
    chain: _Chain
    is_per_machine: bool = False
    # How often its body runs, or None if that is not known.
    repeats: int | None = 1
    # The variables that are not known after it.
    assigned: set[str] = field(default_factory=set)
    # Whether a path leaves it before its last line, and whether one has taken no branch of it so far.
    is_left: bool = False
    is_passed_over: bool = False
    is_continued: bool = False
    # Of a `case`: the word that it matches if that is known, and whether patterns come next.
    subject: str | None = None
    awaits_pattern: bool = False


class ControlFlow:
    """Is told a script's keywords, commands and separators in order. What is in doubt can run."""

    def __init__(self, decides_tests: bool) -> None:
        """If it `decides_tests`, a comparison of known values has one result. `true` and `false` always have."""
        self.blocks: list[Block] = []
        self.has_decided_test = False
        self._decides_tests = decides_tests
        self.restart()

    def restart(self) -> None:
        """Lets the next command run, whatever came before."""
        self._start_chain(True)
        # Of the command that no separator has ended yet, and of the last chain.
        self._pending: _Outcome | None = None
        self._last = _Outcome(True, True)

    @property
    def runs(self) -> bool:
        """Whether the next command can run."""
        return self._chain.runs

    @property
    def awaits_pattern(self) -> bool:
        return bool(self.blocks) and self.blocks[-1].awaits_pattern

    @property
    def num_subshells(self) -> int:
        return sum(block.opener == _SUBSHELL for block in self.blocks)

    def note_assignment(self, name: str) -> None:
        if block := self._innermost("if", "case", *_LOOPS):
            block.assigned.add(name)

    def open(self, opener: str, is_per_machine: bool = False, repeats: int | None = 1) -> None:
        self.blocks.append(Block(opener, self._chain, is_per_machine, repeats))
        self._pending = None
        self._start_chain(self.runs)

    def keyword(self, word: str) -> Block | None:
        """Follows a word that starts a command. Returns the block that it closes, if any."""
        if word == "!":
            self._chain.is_negated = True
        if word == "{":
            self.open(word)
        if not self.blocks:
            return None
        block = self.blocks[-1]
        if block.opener in _OPENERS.get(word, ()):
            return self.close(block.opener)
        if word in ("elif", "else") and block.opener == "if":
            block.is_left |= self.runs
            self._start_chain(block.is_passed_over)
            block.is_passed_over = False
        elif (word, block.opener) in (("then", "if"), ("do", "while")):
            block.is_passed_over = self._last.fails
            self._start_chain(self._last.succeeds)
        elif (word, block.opener) == ("do", "until"):
            block.is_passed_over = self._last.succeeds
            self._start_chain(self._last.fails)
        return None

    def close(self, opener: str) -> Block:
        """Closes the innermost block of this kind, with any that were left open in it."""
        self.separate(";")
        block = self.blocks.pop()
        while block.opener != opener:
            block = self.blocks.pop()
        ends = self.runs
        if opener == "for":
            ends |= block.is_continued
            if not ends:
                block.repeats = 1
        if opener in ("while", "until"):
            # The end of the body leads only to the condition.
            ends = False
        if opener == _SUBSHELL or block.repeats is None:
            ends = block.chain.runs
        ends |= block.is_left or block.is_passed_over
        self._chain = block.chain
        self._pending = _Outcome(ends, ends)
        return block

    def command(self, words: Sequence[str], is_per_machine: bool) -> None:
        """Follows a command that calls none of the script's functions."""
        if words[0] in (*_OPENERS, "for") and not self.awaits_pattern:
            return
        if words[0] == "case" and self._innermost("case") and not self.awaits_pattern:
            self._open_case(words)
        if self.awaits_pattern:
            self._match(words)
            return
        if words[0] in ("if", "while", "until"):
            words = words[1:]
        if list(words[:1]) == ["!"]:
            self._chain.is_negated = True
            words = words[1:]
        if words and self._leaves(words):
            self._pending = _NEVER
            return
        result = self._result(words, is_per_machine)
        self._pending = _Outcome(self.runs and result is not False, self.runs and result is not True)

    def separate(self, separator: str) -> None:
        """Follows what ends a command."""
        if self.awaits_pattern:
            self.blocks[-1].awaits_pattern = separator != ")"
        elif separator == "(":
            self.open(_SUBSHELL)
        elif separator == ")" and self.blocks and self.blocks[-1].opener == _SUBSHELL:
            self.close(_SUBSHELL)
        else:
            # A command may have no words, as an assignment has.
            self._end_command(self._pending or _Outcome(self.runs, self.runs), separator)
            self._pending = None
        if separator.startswith((";;", ";&")) and self.blocks and self.blocks[-1].opener == "case":
            block = self.blocks[-1]
            block.is_left |= self.runs
            block.is_passed_over |= self.runs and separator == ";;&"
            block.awaits_pattern = True
            self._start_chain(self.runs and separator == ";&")

    def _end_command(self, outcome: _Outcome, separator: str) -> None:
        chain = self._chain
        if separator == "|":
            chain.is_piped = True
            return
        # Each command of a pipeline has a shell of its own to exit.
        if chain.is_piped:
            outcome = _Outcome(chain.runs, chain.runs)
        if chain.is_negated:
            outcome = _Outcome(outcome.fails, outcome.succeeds)
        succeeds = outcome.succeeds or chain.skipping.succeeds
        fails = outcome.fails or chain.skipping.fails
        if separator == "&&":
            self._chain = _Chain(chain.starts, succeeds, _Outcome(fails=fails))
        elif separator == "||":
            self._chain = _Chain(chain.starts, fails, _Outcome(succeeds=succeeds))
        else:
            self._last = _Outcome(chain.starts) if separator == "&" else _Outcome(succeeds, fails)
            self._start_chain(any(self._last))

    def _start_chain(self, runs: bool) -> None:
        self._chain = _Chain(runs, runs)

    def _innermost(self, *openers: str) -> Block | None:
        return next((block for block in reversed(self.blocks) if block.opener in openers), None)

    def _leaves(self, words: Sequence[str]) -> bool:
        """Says whether the next line never follows this command, and notes where the script goes on."""
        name = words[0]
        if name == "exec":
            return not all(map(_DESCRIPTOR.fullmatch, words[1:]))
        if name == "return" and (function := self._innermost(FUNCTION)):
            function.is_left |= self.runs
            return True
        loops = [block for block in self.blocks if block.opener in _LOOPS]
        if name in ("break", "continue") and loops:
            # With a number, it may mean any of the loops.
            for loop in loops if words[1:] else loops[-1:]:
                loop.is_left |= self.runs and name == "break"
                loop.is_continued |= self.runs and (name == "continue" or bool(words[1:]))
            return True
        return name == "exit"

    def _can_decide(self, words: Sequence[str], is_per_machine: bool) -> bool:
        """A value may differ from machine to machine, and from one turn of a loop to the next."""
        varies = is_per_machine or self._innermost(*_LOOPS) or marked_names("".join(words))
        return self._decides_tests and not varies

    def _result(self, words: Sequence[str], is_per_machine: bool) -> bool | None:
        """Returns whether a command succeeds, or None if only running it would tell."""
        if len(words) == 1:
            return _CONSTANTS.get(words[0])
        if not (words and self._can_decide(words, is_per_machine)):
            return None
        result = None
        if words[0] == "test":
            result = _compare(words[1:])
        elif (words[0], words[-1]) in (("[", "]"), ("[[", "]]")):
            result = _compare(words[1:-1])
        self.has_decided_test |= result is not None
        return result

    def _open_case(self, words: Sequence[str]) -> None:
        block = self.blocks[-1]
        block.awaits_pattern = True
        block.is_passed_over = self.runs
        if list(words[2:3]) == ["in"] and self._can_decide(words[1:2], block.is_per_machine):
            block.subject = words[1]
            self.has_decided_test = True
        self._start_chain(False)

    def _match(self, words: Sequence[str]) -> None:
        """Follows one pattern of a `case`."""
        block = self.blocks[-1]
        # The first may be on the line of `case WORD in`.
        pattern = words[-1]
        if pattern == "in":
            return
        matches = True if pattern == "*" else None
        if block.subject is not None and not marked_names(pattern):
            matches = fnmatchcase(block.subject, pattern)
        self._start_chain(self.runs or (block.is_passed_over and matches is not False))
        block.is_passed_over &= not matches


def _compare(words: Sequence[str]) -> bool | None:
    """Returns the result of a test of texts or whole numbers, or None for any other."""
    if len(words) == 2 and words[0] in ("-n", "-z"):
        return bool(words[1]) == (words[0] == "-n")
    if len(words) != 3:
        return None
    left, sign, right = words
    # Within `[[`, the right side may be a pattern.
    if sign in _ON_TEXT and not re.search(r"[*?[]", right):
        return bool(_ON_TEXT[sign](left, right))
    if sign in _ON_NUMBERS and all(re.fullmatch(r"-?[0-9]{1,18}", side) for side in (left, right)):
        return _ON_NUMBERS[sign](int(left), int(right))
    return None
