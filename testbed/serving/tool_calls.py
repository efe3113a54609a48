"""Finds the tool calls in an answer while it is written. How the text is cut up makes no difference."""

import json
import re
import uuid

from testbed.json_types import Json
from testbed.serving.reasoning import split_before
from testbed.serving.tools import PYTHON_TAG, Toolbox

# A call up to the brace that opens its arguments.
_CALL_HEAD = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')


class _Candidate:
    """A JSON object that may be a call, as far as it has come."""

    def __init__(self, prefix: str) -> None:
        # The tag and white space before it, which are part of the content if it is no call.
        self.prefix = prefix
        self.characters: list[str] = []
        self.depth = 0
        # Whether its name has been passed on as that of a call.
        self.is_call = False
        self.in_arguments = False
        self._in_string = False
        self._escaped = False

    def append(self, character: str) -> None:
        """Adds a character, and follows the depth of the braces outside strings."""
        self.characters.append(character)
        if self._escaped:
            self._escaped = False
        elif character == '"':
            self._in_string = not self._in_string
        elif self._in_string:
            self._escaped = character == "\\"
        elif character == "{":
            self.depth += 1
        elif character == "}":
            self.depth -= 1


class ToolCallParser:
    """Splits one streamed answer into content and tool calls.

    Arguments that follow their name are passed on as they come. What calls no function on offer stays content.
    """

    def __init__(self, toolbox: Toolbox) -> None:
        self._toolbox = toolbox
        self._opener = toolbox.style.opener
        self._closer = toolbox.style.closer or toolbox.style.separator.strip()
        # Text that is not yet known to be content or a call.
        self._pending = ""
        self._candidate: _Candidate | None = None
        self._at_start = True
        self._after_call = False
        # What `feed` will return next. The deltas are by the call's index.
        self._content = ""
        self._deltas: dict[int, Json] = {}
        self.num_calls = 0

    def feed(self, text: str, final: bool) -> tuple[str, list[Json]]:
        """Returns what is now known to be content, and what is new of the calls, as OpenAI's deltas."""
        self._pending += text
        progressed = True
        while progressed:
            progressed = self._read_object(self._candidate) if self._candidate else self._read_text(final)
        if final and self._candidate and not self._candidate.is_call:
            self._treat_as_content(self._candidate)
        content = self._content
        deltas = [delta for index, delta in self._deltas.items() if self._toolbox.parallel or index == 0]
        self._content = ""
        self._deltas = {}
        return content, deltas

    def _read_text(self, final: bool) -> bool:
        """Reads the pending text outside objects. Returns False once it needs more."""
        if self._after_call:
            self._pending = self._pending.lstrip().removeprefix(self._closer).lstrip()
            if self._closer.startswith(self._pending):
                return False
            if self._pending.startswith(self._closer):
                return True
            self._after_call = False
        if not self._opener:
            return self._read_untagged(final)
        if self._opener in self._pending:
            return self._read_opener(final)
        if final:
            self._emit(self._pending)
        else:
            before_partial_tag, _ = split_before(self._pending, self._opener)
            self._emit(before_partial_tag.rstrip())
        return False

    def _read_untagged(self, final: bool) -> bool:
        """Looks for a call at the answer's start, in a style without tags. Returns whether an object begins."""
        if self._at_start:
            rest = self._pending.lstrip().removeprefix(PYTHON_TAG).lstrip()
            if not final and PYTHON_TAG.startswith(rest):
                return False
            if rest.startswith("{"):
                self._candidate = _Candidate(self._pending.removesuffix(rest))
                self._pending = rest
                return True
            self._at_start = False
        self._emit(self._pending)
        return False

    def _read_opener(self, final: bool) -> bool:
        """Reads past the first opening tag. Returns False if what follows it has yet to come."""
        before, _, after = self._pending.partition(self._opener)
        self._emit(before.rstrip())
        rest = after.lstrip()
        if not (rest or final):
            return False
        prefix = self._pending.removesuffix(rest)
        self._pending = rest
        if rest.startswith("{"):
            self._candidate = _Candidate(prefix)
        else:
            self._content += prefix
        return True

    def _emit(self, text: str) -> None:
        """Moves the start of the pending text to the content."""
        self._content += text
        self._pending = self._pending.removeprefix(text)

    def _read_object(self, candidate: _Candidate) -> bool:
        """Adds the pending text to the candidate. Returns whether the object has ended."""
        text = self._pending
        self._pending = ""
        for position, character in enumerate(text):
            depth_before = candidate.depth
            candidate.append(character)
            if depth_before == 1 and candidate.depth == 2 and not candidate.is_call:
                head = _CALL_HEAD.fullmatch("".join(candidate.characters))
                if head and head[1] in self._toolbox.functions:
                    candidate.is_call = candidate.in_arguments = True
                    self._start_call(head[1])
            if candidate.in_arguments:
                self._add_arguments(character)
                candidate.in_arguments = candidate.depth > 1
            if not candidate.depth:
                self._pending = text[position + 1 :]
                self._candidate = None
                self._after_call = candidate.is_call or self._parse_whole_call("".join(candidate.characters))
                if not self._after_call:
                    self._treat_as_content(candidate)
                return True
        return False

    def _parse_whole_call(self, text: str) -> bool:
        """Parses a call whose keys are in another order, or that has no arguments. Returns whether it is one."""
        try:
            call = json.loads(text)
        except (ValueError, RecursionError):
            return False
        name = call.get("name")
        arguments = call.get("arguments", call.get("parameters", {}))
        if not (isinstance(name, str) and name in self._toolbox.functions and isinstance(arguments, dict)):
            return False
        self._start_call(name)
        self._add_arguments(json.dumps(arguments))
        return True

    def _treat_as_content(self, candidate: _Candidate) -> None:
        self._content += candidate.prefix + "".join(candidate.characters)
        self._candidate = None
        self._at_start = False

    def _start_call(self, name: str) -> None:
        self._deltas[self.num_calls] = {
            "index": self.num_calls,
            "id": f"call_{uuid.uuid4().hex[:24]}",
            "type": "function",
            "function": {"name": name, "arguments": ""},
        }
        self.num_calls += 1

    def _add_arguments(self, text: str) -> None:
        index = self.num_calls - 1
        delta = self._deltas.setdefault(index, {"index": index, "function": {"arguments": ""}})
        delta["function"]["arguments"] += text
