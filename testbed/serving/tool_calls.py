"""Finds the tool calls in an answer while it is written. How the text is cut up makes no difference."""

import json
import re
import uuid
from typing import Any

from testbed.serving.reasoning import split_before
from testbed.serving.tools import PYTHON_TAG, Toolbox

Json = dict[str, Any]
_HEAD = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')


class _Candidate:
    """A JSON object that may be a call, as far as it has come."""

    def __init__(self, lead: str) -> None:
        # What stood before it, and is part of the answer if it is no call.
        self.lead = lead
        self.characters: list[str] = []
        self.depth = 0
        self.announced = self.in_arguments = False
        self._in_string = self._escaped = False

    def take(self, character: str) -> None:
        self.characters.append(character)
        if self._escaped:
            self._escaped = False
        elif character == '"':
            self._in_string = not self._in_string
        elif self._in_string:
            self._escaped = character == "\\"
        else:
            self.depth += (character == "{") - (character == "}")


class ToolCallParser:
    """Arguments that follow their name are passed on as they come. What calls no function on offer stays text."""

    def __init__(self, toolbox: Toolbox) -> None:
        self._toolbox, self._opener = toolbox, toolbox.style.opener
        self._closer = toolbox.style.closer or toolbox.style.separator.strip()
        self._held = ""
        self._candidate: _Candidate | None = None
        self._at_start, self._after_call = True, False
        self._content = ""
        self._deltas: dict[int, Json] = {}
        self.count = 0

    def feed(self, text: str, final: bool) -> tuple[str, list[Json]]:
        """Returns what is now known to be text, and what is new of the calls, as OpenAI's deltas."""
        self._held += text
        while self._read_object(self._candidate) if self._candidate else self._read_text(final):
            pass
        if final and self._candidate and not self._candidate.announced:
            self._give_up(self._candidate)
        deltas = [own for index, own in self._deltas.items() if self._toolbox.parallel or not index]
        content, self._content, self._deltas = self._content, "", {}
        return content, deltas

    def _read_text(self, final: bool) -> bool:
        """Returns whether an object begins."""
        if self._after_call:
            self._held = self._held.lstrip().removeprefix(self._closer).lstrip()
            if self._closer.startswith(self._held):
                return False
            if self._held.startswith(self._closer):
                return True
            self._after_call = False
        text, lead = self._held, ""
        if not self._opener:
            rest = text.lstrip().removeprefix(PYTHON_TAG).lstrip()
            if self._at_start and not final and PYTHON_TAG.startswith(rest):
                return False
            if self._at_start and rest.startswith("{"):
                self._held, self._candidate = rest, _Candidate(text.removesuffix(rest))
                return True
            self._at_start = False
        elif self._opener in text:
            before, _, rest = text.partition(self._opener)
            self._content += (before := before.rstrip())
            text, rest = text.removeprefix(before), rest.lstrip()
            if not (rest or final):
                self._held = text
                return False
            self._held, lead = rest, text.removesuffix(rest)
            if rest.startswith("{"):
                self._candidate = _Candidate(lead)
            else:
                self._content += lead
            return True
        sure = split_before(text, self._opener)[0].rstrip() if self._opener and not final else text
        self._content += sure
        self._held = text.removeprefix(sure)
        return False

    def _read_object(self, candidate: _Candidate) -> bool:
        """Returns whether it has ended."""
        text, self._held = self._held, ""
        for at, character in enumerate(text):
            depth = candidate.depth
            candidate.take(character)
            if (depth, candidate.depth) == (1, 2) and not candidate.announced:
                head = _HEAD.fullmatch("".join(candidate.characters))
                if head and head[1] in self._toolbox.functions:
                    candidate.announced = candidate.in_arguments = True
                    self._announce(head[1])
            if candidate.in_arguments:
                self._add_arguments(character)
                candidate.in_arguments = candidate.depth > 1
            if not candidate.depth:
                self._held, self._candidate = text[at + 1 :], None
                self._after_call = candidate.announced or self._take_whole("".join(candidate.characters))
                if not self._after_call:
                    self._give_up(candidate)
                return True
        return False

    def _take_whole(self, text: str) -> bool:
        """For a call whose keys are in another order, or that has no arguments. Returns whether it is one."""
        try:
            call = json.loads(text)
        except (ValueError, RecursionError):
            return False
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters", {}))
        if not (isinstance(name, str) and name in self._toolbox.functions and isinstance(arguments, dict)):
            return False
        self._announce(name)
        self._add_arguments(json.dumps(arguments))
        return True

    def _give_up(self, candidate: _Candidate) -> None:
        self._content += candidate.lead + "".join(candidate.characters)
        self._candidate, self._at_start = None, False

    def _announce(self, name: str) -> None:
        head = {"index": self.count, "id": f"call_{uuid.uuid4().hex[:24]}", "type": "function"}
        self._deltas[self.count] = head | {"function": {"name": name, "arguments": ""}}
        self.count += 1

    def _add_arguments(self, text: str) -> None:
        index = self.count - 1
        self._deltas.setdefault(index, {"index": index, "function": {"arguments": ""}})["function"]["arguments"] += text
