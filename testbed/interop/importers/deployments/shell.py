"""Splits a shell script into commands and words, as a shell would. It runs nothing."""

import math
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from testbed.errors import InputError
from testbed.interop.importers.deployments.control_flow import FUNCTION, Block, ControlFlow
from testbed.interop.importers.deployments.variables import (
    COMMAND_OUTPUT,
    bounded,
    closing,
    expand,
    expand_one,
    mark,
    marked_names,
)

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=")
_REDIRECTION = re.compile(r"[0-9]?(<<<|<<-?|&>>?|>>|>&|<&|>\||>|<)")
_SEPARATOR = re.compile(r"&&|\|\||;;&?|;&|[;&|()\n]")
_CONTINUATION = re.compile(r"\\[ \t]*\n")
_BLANKS = re.compile(r"(?:[ \t]|\\[ \t]*\n|`#[^`\n]*`)+|#[^\n]*")
_ARRAY = re.compile(r'"?\$\{(\w+)\[@\]\}"?')
_ALL_ARGUMENTS = re.compile(r'"\$(@|\{@\})"')
_FUNCTION = re.compile(r"(?:function[ \t]+([\w:-]+)(?:[ \t]*\(\))?|([\w:-]+)[ \t]*\(\))\s*(?=\{)")
# A condition, a loop or a profile with one of these words chooses between machines.
NAMES_A_MACHINE = re.compile(r"node|rank|host|procid|worker|leader", re.IGNORECASE)
# A few functions that each call the next twice would take for ever.
_MAX_CALLS = 1000
_DECLARATIONS = ("export", "local", "declare", "readonly", "typeset")
_PLAIN_KEYWORDS = ("then", "else", "elif", "do", "{", "}", "!", "$")
# What follows one of these and `&&` may not happen. Most other commands are there to succeed.
_TESTS = ("[", "[[", "test", "grep", "command", "which", "type")
_HEADING = re.compile(r".*?(?=\b(?:then|do)\b|$)", re.MULTILINE)
_ARITHMETIC = re.compile(r"\(\(([^()\n]*)\)\)")


class Command(NamedTuple):
    """One command of a script, with its variables expanded."""

    words: list[str]
    # The variables that it is started with.
    environment: dict[str, str]
    line: int
    # Those around it.
    blocks: tuple[Block, ...]
    # By path, the files that the script has written so far.
    files: dict[str, str]

    @property
    def is_per_machine(self) -> bool:
        """Whether a condition or a loop around it chooses the machine that runs it."""
        return any(block.is_per_machine for block in self.blocks)

    @property
    def repeats(self) -> int | None:
        """How often the loops around it run it, or None if that is not known. It is settled once they are read."""
        counts = [block.repeats for block in self.blocks]
        return None if None in counts else math.prod(filter(None, counts))


class Script:
    """The commands of a script that can run, in order. A variable that is set under a condition is not known."""

    def __init__(self, text: str, environment: Mapping[str, str], decides_tests: bool = True) -> None:
        self.flow = ControlFlow(decides_tests)
        self._text = text
        self._position = 0
        self._variables = dict(environment)
        self._exported = dict.fromkeys(environment)
        self._arrays: dict[str, list[str]] = {}
        self._files: dict[str, str] = {}
        # By name, each function's body, after as many empty lines as go before it in the script.
        self._functions: dict[str, str] = {}
        self._num_calls = 0
        self._called: set[str] = set()
        # By name, what each `local` variable of the function that is being read hides. None stands for nothing.
        self._hidden: dict[str, str | None] = {}
        # The variables and the exported names from before each subshell that is open.
        self._before_subshells: list[tuple[dict[str, str], dict[str, None]]] = []
        # Those of the function that is being read. The script itself is read as if it had none.
        self._arguments: list[str] = []
        self._follows_test = False
        # The one that ended the last command.
        self._separator = "\n"

    def commands(self) -> Iterator[Command]:
        """Yields each command. Raises `InputError`, which names the line."""
        while self._position < len(self._text):
            line = self._text.count("\n", 0, self._position) + 1
            try:
                words, assigned = self._read_command()
            except InputError as error:
                raise InputError(f"line {line}: {error}") from None
            separator = self._separator
            yield from self._follow(words, assigned, line)
            self.flow.separate(separator)
            if self.flow.num_subshells > len(self._before_subshells):
                self._before_subshells.append((dict(self._variables), dict(self._exported)))
            while self.flow.num_subshells < len(self._before_subshells):
                self._variables, self._exported = self._before_subshells.pop()

    def _follow(self, words: list[str], assigned: dict[str, str], line: int) -> Iterator[Command]:
        """Yields a command, or those of the function that it calls, if it can run."""
        if not words:
            return
        runs = self.flow.runs and not self.flow.awaits_pattern
        if runs and re.match(r"--?[a-zA-Z]", words[0]):
            raise InputError(f"line {line} starts with a flag. End the line before it with a backslash.")
        if words[0] in self._functions and not self.flow.awaits_pattern:
            self._called.add(words[0])
            if runs:
                for command in self._call(words[0], words[1:]):
                    yield command._replace(environment=command.environment | assigned)
                return
        if runs:
            exported = {name: self._variables.get(name, mark(name)) for name in self._exported}
            yield Command(words, exported | assigned, line, tuple(self.flow.blocks), dict(self._files))
        self.flow.command(words, self._names_a_machine())

    def uncalled_commands(self) -> Iterator[Command]:
        """Yields, after `commands`, those of the other functions, which an argument of the script may choose."""
        for name in reversed(list(self._functions)):
            if name not in self._called:
                self.flow.restart()
                yield from self._call(name, [])

    def _read_function(self) -> bool:
        """Notes the function that is defined next, and says whether there is one."""
        match = self._take(_FUNCTION)
        if match:
            end = closing(self._text, self._position)
            lines_before = "\n" * self._text.count("\n", 0, self._position)
            if self.flow.runs:
                self._functions[match[1] or match[2]] = lines_before + self._text[self._position + 1 : end]
            self._position = end + 1
        return bool(match)

    def _call(self, name: str, arguments: list[str]) -> Iterator[Command]:
        """Yields the commands of a function. One that calls itself is read once."""
        self._num_calls += 1
        if self._num_calls > _MAX_CALLS:
            raise InputError(f"it calls its functions over {_MAX_CALLS:,} times. Write the server's line itself.")
        caller_text = self._text
        caller_position = self._position
        caller_arguments = self._arguments
        caller_hidden = self._hidden
        body = self._functions.pop(name)
        self._called.add(name)
        self._hidden = {}
        self._text = body
        self._position = 0
        self._set_arguments(arguments)
        self.flow.open(FUNCTION)
        yield from self.commands()
        self.flow.close(FUNCTION)
        for variable, value in self._hidden.items():
            self._variables.pop(variable, None)
            if value is not None:
                self._variables[variable] = value
        self._hidden = caller_hidden
        self._functions[name] = body
        self._text = caller_text
        self._position = caller_position
        self._set_arguments(caller_arguments)

    def _set_arguments(self, arguments: list[str]) -> None:
        self._arguments = arguments
        self._variables = {name: value for name, value in self._variables.items() if not name.isdigit()}
        self._variables |= {str(number): word for number, word in enumerate(arguments, 1)}
        self._variables["@"] = bounded(" ".join(arguments))

    def _read_command(self) -> tuple[list[str], dict[str, str]]:
        """Returns the words of the next command, and the variables that are set only for it."""
        words: list[str] = []
        assigned: dict[str, str] = {}
        targets: dict[str, tuple[str, bool]] = {}
        separator = "\n"
        while self._skip_blanks():
            if not words and self._read_function():
                continue
            if not words and (arithmetic := self._take(_ARITHMETIC)):
                words = ["let", arithmetic[1]]
            elif redirection := self._take(_REDIRECTION):
                self._skip_blanks()
                is_quoted = self._text.startswith(("'", '"', "\\"), self._position)
                targets[redirection[1]] = ("".join(self._read_word(splits=False)), is_quoted)
            elif match := self._take(_SEPARATOR):
                separator = match[0]
                # The `tee` after one of these writes a file that a server may read. After a server it only logs.
                is_text = separator == "|" and words[:1] in (["cat"], ["echo"], ["printf"])
                if is_text and self._skip_blanks() and self._text.startswith("tee", self._position):
                    continue
                break
            elif (not words or words[0] in _DECLARATIONS) and (match := self._take(_ASSIGNMENT)):
                self._read_assignment(match, assigned)
            else:
                words = self._without_keyword(words + self._read_word())
        self._write_files(words, targets)
        self._separator = separator
        while separator in ("&&", "||", "|") and self._skip_blanks() and self._text[self._position] == "\n":
            self._position += 1
        follows_test = self._follows_test
        is_test = bool(words) and words[0] in (*_TESTS, "let")
        self._follows_test = separator == "||" or (separator == "&&" and (is_test or follows_test))
        if self.flow.awaits_pattern:
            return words, {}
        if words[:1] == ["for"]:
            self._open_loop(words)
        elif self.flow.runs and (not words or words[0] in _DECLARATIONS):
            self._assign(words, assigned, is_known=not follows_test)
            words = []
        elif self.flow.runs:
            self._change_variables(words)
        return words, assigned

    def _assign(self, declaration: list[str], assigned: Mapping[str, str], is_known: bool) -> None:
        names = [*assigned, *filter(str.isidentifier, declaration[1:])]
        if declaration[:1] == ["export"]:
            self._exported |= dict.fromkeys(names)
        if declaration[:1] == ["local"]:
            self._hidden = {name: self._variables.get(name) for name in names} | self._hidden
        self._variables |= assigned
        if not is_known:
            self._forget(assigned)

    def _forget(self, names: Iterable[str]) -> None:
        for name in names:
            self._variables[name] = mark(name)
            self._arrays.pop(name, None)

    def _without_keyword(self, words: list[str]) -> list[str]:
        if len(words) != 1 or (self.flow.awaits_pattern and words != ["esac"]):
            return words
        if closed := self.flow.keyword(words[0]):
            self._forget(closed.assigned)
        if words[0] in ("if", "case", "while", "until"):
            self.flow.open(words[0], self._names_a_machine())
        return [] if words[0] in _PLAIN_KEYWORDS else words

    def _names_a_machine(self) -> bool:
        """Says whether the line that is being read names a machine, before any `then` or `do`."""
        start = self._text.rfind("\n", 0, self._position - 1) + 1
        heading = _HEADING.match(self._text, start)
        return bool(heading and NAMES_A_MACHINE.search(heading[0]))

    def _change_variables(self, words: list[str]) -> None:
        """Follows a command that sets, shifts or unsets variables."""
        if words[0] == "read":
            self._forget(filter(str.isidentifier, words[1:]))
        if words[0] == "let":
            self._forget(re.findall(r"(\w+)\s*(?:[-+*/]?=(?!=)|\+\+|--)", " ".join(words[1:])))
        if words[0] == "shift":
            count = "".join(words[1:2])
            self._set_arguments(self._arguments[int(count) if re.fullmatch(r"[0-9]{1,4}", count) else 1 :])
        if words[0] == "unset":
            for name in words[1:]:
                self._variables.pop(name, None)
                self._exported.pop(name, None)

    def _open_loop(self, words: list[str]) -> None:
        items = words[3:]
        repeats: int | None = len(items)
        if counted := re.fullmatch(r"\{([0-9]{1,4})\.\.([0-9]{1,4})\}", "".join(items)):
            repeats = abs(int(counted[2]) - int(counted[1])) + 1
        if not items or marked_names("".join(items)):
            repeats = None
        self.flow.open("for", self._names_a_machine(), repeats)
        self._variables |= {name: mark(name) for name in words[1:2]}

    def _read_assignment(self, match: re.Match[str], assigned: dict[str, str]) -> None:
        name, appends = match.groups()
        if self.flow.runs:
            self.flow.note_assignment(name)
        before = self._variables.get(name, "") if appends else ""
        if not self._take(re.compile(r"\(")):
            # A later assignment on the line may use this one.
            value = "".join(self._read_word(splits=False, variables=assigned))
            assigned[name] = bounded(before + value)
            return
        items = self._arrays.get(name, before.split()) if appends else []
        while self._skip_blanks() and not self._take(re.compile(r"\)")):
            if not self._take(_SEPARATOR) and not self._take(_REDIRECTION):
                items = items + self._read_word()
        if self.flow.runs:
            self._arrays[name] = items
        assigned[name] = bounded(" ".join(items))

    def _write_files(self, words: list[str], targets: Mapping[str, tuple[str, bool]]) -> None:
        """Reads a command's here-document, and notes the file that `cat`, `tee`, `echo` or `printf` would write."""
        content = None
        if here := targets.get("<<") or targets.get("<<-"):
            content = self._read_here_document(*here, strips_tabs="<<-" in targets)
        elif words[:1] == ["echo"]:
            content = " ".join(word for word in words[1:] if word != "-e").replace("\\n", "\n") + "\n"
        elif words[:1] == ["printf"]:
            content = "\n".join(words[2:] or words[1:]).replace("\\n", "\n") + "\n"
        if content is None or not self.flow.runs:
            return
        if "tee" in words[:-1]:
            self._files[words[-1]] = content
        elif ">>" in targets:
            path = targets[">>"][0]
            self._files[path] = self._files.get(path, "") + content
        elif ">" in targets:
            self._files[targets[">"][0]] = content

    def _read_here_document(self, delimiter: str, is_quoted: bool, strips_tabs: bool) -> str:
        """Takes the lines of a here-document out of the script. They start after the command's own line."""
        start = self._text.find("\n", self._position - 1) + 1
        end = re.compile(rf"^[ \t]*{re.escape(delimiter)}[ \t]*$", re.MULTILINE).search(self._text, start)
        if not (start and end):
            raise InputError("a here-document never ends. Add its last line.")
        content = self._text[start : end.start()]
        self._text = self._text[:start] + "\n" * content.count("\n") + self._text[end.end() :]
        if strips_tabs:
            content = re.sub(r"(?m)^\t+", "", content)
        return content if is_quoted else expand(content, self._variables)

    def _read_word(self, splits: bool = True, variables: Mapping[str, str] | None = None) -> list[str]:
        """Returns the words that the next one expands to. An unquoted variable may give several, or none."""
        if splits and self._take(_ALL_ARGUMENTS):
            return list(self._arguments)
        array = _ARRAY.match(self._text, self._position)
        if array and splits and array[1] in self._arrays:
            self._position = array.end()
            return list(self._arrays[array[1]])
        scope = self._variables | dict(variables) if variables else self._variables
        words: list[str] = []
        word: str | None = None
        while self._position < len(self._text) and self._text[self._position] not in " \t\n;&|()<>":
            is_variable = self._text[self._position] == "$"
            if self._take(_CONTINUATION):
                continue
            part = self._read_part(scope)
            if not (is_variable and splits):
                word = bounded((word or "") + part)
                continue
            for index, piece in enumerate(re.split(r"\s+", part)):
                if index and word is not None:
                    words.append(word)
                    word = None
                if piece:
                    word = (word or "") + piece
        return words if word is None else [*words, word]

    def _read_part(self, variables: dict[str, str], in_quotes: bool = False) -> str:
        """Returns the value of the next character, escape, quotation or variable."""
        text = self._text
        start = self._position
        character = text[start]
        if character == "$":
            value, self._position = expand_one(text, start, variables)
            return value
        if character == "`" or (character == "'" and not in_quotes):
            end = text.find(character, start + 1)
            if end < 0:
                raise InputError(f"a {character} is never closed. Close it.")
            self._position = end + 1
            return mark(COMMAND_OUTPUT) if character == "`" else text[start + 1 : end]
        self._position += 1
        escaped = text[start + 1 : start + 2]
        if character == "\\" and (not in_quotes or escaped in '"$`\\\n'):
            self._position += 1
            return escaped.strip("\n")
        if character != '"':
            return character
        quoted = ""
        while not text.startswith('"', self._position):
            if self._position >= len(text):
                raise InputError('a " is never closed. Close it.')
            quoted = bounded(quoted + self._read_part(variables, in_quotes=True))
        self._position += 1
        return quoted

    def _skip_blanks(self) -> bool:
        """Moves past blanks and comments, and says whether any text is left."""
        while self._take(_BLANKS):
            pass
        return self._position < len(self._text)

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        match = pattern.match(self._text, self._position)
        if match:
            self._position = match.end()
        return match


def split_words(text: str) -> list[str]:
    """Splits a command that no shell reads, such as Compose's. Raises `InputError`."""
    try:
        return shlex.split(_CONTINUATION.sub(" ", text))
    except ValueError:
        raise InputError("a command has a quotation that is never closed. Close it.") from None
