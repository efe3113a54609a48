"""Reads the command that a systemd unit or a Dockerfile starts."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from testbed.interop.importers.deployments.processes import Process, command_processes, container_processes, env_file
from testbed.interop.importers.deployments.shell import split_words
from testbed.interop.importers.deployments.variables import bounded, expand, mark, value_of

# Each is matched against a file without its comments. A script that only writes such a file starts otherwise.
UNIT_START = re.compile(r"\s*(;.*\n\s*)*\[(Unit|Service|Install)\]")
DOCKERFILE_START = re.compile(r"\s*(ARG|FROM)[ \t]", re.IGNORECASE)
_HERE_DOCUMENT = re.compile(r"""(?ms)<<-?["']?(\w+)[^\n]*\n.*?^\s*\1$""")


def unit_processes(text: str, file: Process) -> Iterator[Process]:
    """Yields the servers and routers that a unit's `ExecStart` starts. Raises `InputError`."""
    text = re.sub(r"(?m)^[ \t]*[#;].*\n?", "", text).replace("\\\n", " ")
    # A specifier, such as a template's `%i`, has a value only where the unit runs.
    text = re.sub(r"%([%a-zA-Z])", lambda match: "%" if match[1] == "%" else mark(f"SPECIFIER_{match[1]}"), text)
    assignments = [word.partition("=") for line in _unit_values(text, "Environment") for word in split_words(line)]
    environment = {name: value for name, _, value in assignments}
    warnings = []
    for path in _unit_values(text, "EnvironmentFile"):
        content = file.read(path.removeprefix("-"))
        environment |= env_file(content or "")
        if content is None:
            warnings.append("An EnvironmentFile of the unit is not here, so it is not read. Put it beside the unit.")
    # A file that is not read may set any variable, and wins over `Environment`.
    known = {} if warnings else environment
    for line in _unit_values(text, "ExecStart"):
        words = [part for word in split_words(line.lstrip("-+!")) for part in _unit_words(word, known)]
        process = replace(file, place="ExecStart", words=words, environment=environment, warnings=warnings)
        yield from command_processes(replace(process, is_on_host=True, has_unread_variables=bool(warnings)))


def _unit_values(text: str, key: str) -> list[str]:
    """Returns the values of a key that may be repeated. An empty one drops those before it."""
    values: list[str] = []
    for value in re.findall(rf"(?m)^[ \t]*{key}[ \t]*=(.*)$", text):
        values = [*values, value.strip()] if value.strip() else []
    return values


def _unit_words(word: str, variables: dict[str, str]) -> list[str]:
    """Expands a word as systemd does: `$NAME` only as a whole word, which it splits, and `${NAME}` anywhere."""
    if re.fullmatch(r"\$\w+", word):
        return split_words(value_of(word[1:], variables))
    return [
        bounded(re.sub(r"\$\$|\$\{(\w+)\}", lambda match: value_of(match[1], variables) if match[1] else "$", word))
    ]


def dockerfile_processes(text: str, file: Process) -> list[Process]:
    """Returns what a container of the last stage starts if it is given no arguments. Raises `InputError`."""
    text = re.sub(r"\\[ \t]*\n\s*?(?=[ \t]*\S)", "", re.sub(r"(?m)^[ \t]*#.*\n?", "", text))
    stages: dict[str, tuple[Process, list[str]]] = {}
    name = ""
    build_arguments: dict[str, str] = {}
    container = file
    entrypoint: list[str] = []
    has_own_command = False
    for instruction, rest in re.findall(r"(?m)^[ \t]*(\w+)[ \t]+(.*)$", _HERE_DOCUMENT.sub("", text)):
        instruction = instruction.upper()
        variables = build_arguments | dict(container.environment)
        if instruction == "FROM":
            stages[name] = (container, entrypoint)
            image, *alias = [word for word in rest.split() if not word.startswith("--")] or ["scratch"]
            image = expand(image, build_arguments)
            container, entrypoint = stages.get(image.lower(), (replace(file, image=image), []))
            name = "".join(alias[1:]).lower()
            has_own_command = False
        elif instruction == "ARG" and "=" in rest:
            build_arguments |= _assigned(rest, variables)
        elif instruction == "ENV":
            container = replace(container, environment={**container.environment, **_assigned(rest, variables)})
        elif instruction == "CMD":
            container = replace(container, words=_command(rest))
            has_own_command = True
        elif instruction == "ENTRYPOINT":
            entrypoint = _command(rest)
            # It drops the command of the image that this one is built on.
            container = replace(container, words=container.words if has_own_command else ())
    return container_processes(replace(container, words=[*entrypoint, *container.words]), bool(entrypoint))


def _assigned(text: str, variables: dict[str, str]) -> dict[str, str]:
    """Reads `NAME=VALUE ...`, or the older `NAME VALUE`."""
    words = split_words(text)
    if words and "=" not in words[0]:
        words = [f"{words[0]}={' '.join(words[1:])}"]
    return {name: expand(value, variables) for name, _, value in (word.partition("=") for word in words)}


def _command(text: str) -> list[str]:
    """Reads a JSON list of words. Docker gives anything else to a shell."""
    with suppress(ValueError):
        words = json.loads(text)
        if isinstance(words, list):
            return [str(word) for word in words]
    return ["sh", "-c", text]
