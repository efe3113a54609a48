"""Finds the servers and routers that a command starts, through `sh -c`, `docker run`, `nohup` and the like."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from testbed.errors import InputError
from testbed.interop.importers.deployments.documents import file_text
from testbed.interop.importers.deployments.shell import Command, Script
from testbed.interop.importers.deployments.variables import mark, marked_names, unresolved

# By the words that start it, each program that is read. A longer start comes before a shorter one.
_PROGRAMS = {
    ("vllm", "serve"): "vllm",
    ("vllm.entrypoints.cli.main", "serve"): "vllm",
    ("vllm.entrypoints.openai.api_server",): "vllm",
    ("vllm.entrypoints.api_server",): "vllm",
    ("dynamo.vllm",): "vllm",
    ("sglang", "serve"): "sglang",
    ("sglang.launch_server",): "sglang",
    ("dynamo.sglang",): "sglang",
    ("trtllm-serve", "disaggregated"): "trtllm-router",
    ("trtllm-serve", "serve"): "trtllm",
    ("trtllm-serve",): "trtllm",
    ("dynamo.trtllm",): "trtllm",
    ("sglang_router.launch_router",): "sglang-router",
    ("sglang-router",): "sglang-router",
    ("vllm_router.launch_router",): "vllm-router",
    ("vllm_router.app",): "vllm-router",
    ("vllm-router",): "vllm-router",
    ("dynamo.frontend",): "dynamo-router",
}
# By a part of an image's name, the program that it starts if it is given only arguments.
_ENTRYPOINTS = {
    "sgl-model-gateway": ("sglang-router",),
    "sglang-router": ("sglang-router",),
    "lmstack-router": ("vllm-router",),
    "vllm-router": ("vllm-router",),
    "vllm": ("vllm", "serve"),
    "llm-d-cuda": ("vllm", "serve"),
}
_SHELLS = ("sh", "bash", "dash", "zsh", "ash")
# A server's name among the arguments of these does not start it.
_NOT_LAUNCHERS = (
    *("echo", "printf", "pkill", "pgrep", "killall", "grep", "which", "command", "type", "pip", "pip3", "cd", "mkdir"),
    *("if", "while", "until", "[", "[[", "test", "curl", "cat", "tee", "log", "ls", "rm", "for", "case", "unset"),
)
_DOCKER_SWITCHES = re.compile(
    r"-[dtiPq]+|--(rm|detach|tty|interactive|privileged|init|read-only|publish-all|quiet|no-healthcheck|replace"
    r"|oom-kill-disable|sig-proxy|use-api-socket)"
)
# They start a command on another machine, or on GPUs of their own choice.
_REMOTE_LAUNCHERS = {"ssh", "srun", "sbatch", "mpirun", "pdsh", "kubectl", "ray"}
_HAS_DEFAULT = re.compile(r"\$\{\w+:?[-=+]")
_MAX_DEPTH = 8


@dataclass(frozen=True)
class Process:
    """A command, and what its file says about where it runs."""

    # Names it in messages, as in `line 4` or `Deployment llama`.
    place: str
    # Of the file that describes it.
    folder: Path
    words: Sequence[str] = ()
    # An engine's name, or a kind of router. It is empty until the command is recognised.
    program: str = ""
    is_dynamo_worker: bool = False
    environment: Mapping[str, str] = field(default_factory=dict)
    # Whether it also has the variables of a file, a ConfigMap or a Secret that could not be read.
    has_unread_variables: bool = False
    image: str | None = None
    # The values of the node labels that choose its GPU.
    gpu_labels: Sequence[str] = ()
    # The GPUs that its manifest reserves for each pod.
    reserved_gpus: int = 0
    # Whether it runs on the one machine that the file describes, and outside a container.
    is_on_host: bool = False
    # What its container takes of that machine, as in `port 8000` and `GPU 0`.
    claims: Sequence[str] = ()
    count: int = 1
    # The nodes of one server, where the manifest and not the command says so.
    nodes: int = 1
    # `prefill` or `decode`, where a label says so.
    role: str | None = None
    # By path, the files that the deployment itself holds.
    files: Mapping[str, str] = field(default_factory=dict)
    # By path in the container, each path on the host.
    volumes: Mapping[str, str] = field(default_factory=dict)
    warnings: Sequence[str] = ()

    def host_path(self, path: str) -> Path:
        """Returns where a path of this process is on this machine, if it is here at all."""
        for inside in sorted(self.volumes, key=len, reverse=True):
            if PurePosixPath(path).is_relative_to(inside):
                return self.folder / self.volumes[inside] / PurePosixPath(path).relative_to(inside)
        return self.folder / path

    def read(self, path: str) -> str | None:
        """Returns a file that the deployment writes or mounts, or that lies beside it. Raises `InputError`."""
        name = PurePosixPath(path).name
        namesakes = [text for written, text in self.files.items() if PurePosixPath(written).name == name]
        if path in self.files or len(namesakes) == 1:
            return self.files.get(path, namesakes[0])
        for candidate in (self.host_path(path), self.folder / name):
            if candidate.is_file():
                return file_text(candidate)
        return None


def script_processes(text: str, outer: Process, depth: int = 0) -> Iterator[Process]:
    """Yields the servers and routers that a script starts. Raises `InputError`."""
    warnings = list(outer.warnings)
    if outer.has_unread_variables and _HAS_DEFAULT.search(text):
        warnings.append(
            "The container takes variables from a file, a ConfigMap or a Secret that is not read, so each "
            "${VAR:-default} is its default. Check those, or write the values in the file."
        )
    script = Script(text, outer.environment)
    found = _started(script.commands(), outer, warnings, depth)
    if not found and script.flow.has_decided_test:
        # The script needs an argument or a variable, as when it starts with a check for one.
        warnings.append(
            "With only the values in the file, the script starts no server. So every branch of its conditions is read."
        )
        script = Script(text, outer.environment, decides_tests=False)
        found = _started(script.commands(), outer, warnings, depth)
    yield from found or _started(script.uncalled_commands(), outer, warnings, depth)


def _started(commands: Iterable[Command], outer: Process, warnings: list[str], depth: int) -> list[Process]:
    started: list[Process] = []
    # Only a loop's end tells how often it runs.
    for command in list(commands):
        if command.words[0] in ("source", ".") and not command.words[-1].endswith("activate"):
            warnings.append("The deployment's script sources another, which is not read. Its variables count as unset.")
        process = replace(
            outer,
            place=outer.place or f"line {command.line}",
            words=command.words,
            environment=command.environment,
            count=outer.count * (command.repeats or 1),
            is_on_host=outer.is_on_host and not command.is_per_machine,
            files={**outer.files, **command.files},
            warnings=tuple(warnings),
        )
        for found in command_processes(process, depth + 1):
            if command.repeats is None:
                raise InputError(f"{found.place} is in a loop of unknown length. List the loop's items in the file.")
            # One line that runs again on the same machine, as for `start` and `restart`, is the same server.
            if not (found in started and (found.is_on_host or found.claims)):
                started.append(found)
    return started


def container_processes(container: Process, has_entrypoint: bool, depth: int = 0) -> list[Process]:
    """Returns what a container starts. Without an entrypoint of its own it may have the image's."""
    found = list(command_processes(container, depth + 1))
    if found or has_entrypoint or not container.words:
        return found
    first = container.words[0]
    if PurePosixPath(first).name in (*_SHELLS, "python", "python3", "ray", "sleep", "vllm", "hf", "huggingface-cli"):
        return []
    repository = (container.image or "").lower()
    entrypoint = next((words for part, words in _ENTRYPOINTS.items() if part in repository), None)
    # An image of one's own is known by its flags.
    if entrypoint is None and {"--max-model-len", "--gpu-memory-utilization", "--max-num-seqs"} & {
        word.partition("=")[0] for word in container.words
    }:
        entrypoint = _ENTRYPOINTS["vllm"]
    if entrypoint is None:
        return []
    arguments = container.words[1:] if first == "serve" else container.words
    return list(command_processes(replace(container, words=[*entrypoint, *arguments]), depth + 1))


def command_processes(process: Process, depth: int = 0) -> Iterator[Process]:
    """Yields the servers and routers that one command starts. Words before a known program only launch it."""
    if depth > _MAX_DEPTH:
        raise InputError(f"{process.place}: its shells and scripts nest too deeply. Write the server's line itself.")
    words = list(process.words)
    environment = dict(process.environment)
    if not words or words[0] in _NOT_LAUNCHERS:
        return
    names = [PurePosixPath(word).name for word in words]
    for index, name in enumerate(names):
        is_on_host = process.is_on_host and _REMOTE_LAUNCHERS.isdisjoint(names[:index])
        inner = replace(process, words=words[index + 1 :], environment=environment, is_on_host=is_on_host)
        if assignment := re.fullmatch(r"([A-Za-z_]\w*)=(.*)", words[index], re.DOTALL):
            environment[assignment[1]] = assignment[2]
        elif name in ("docker", "podman", "nerdctl") and "run" in inner.words[:2]:
            yield from _docker_run(replace(inner, words=inner.words[inner.words.index("run") + 1 :]), depth)
            return
        elif script := _script_of(name, words[index], inner):
            yield from script_processes(script, inner, depth)
            return
        for start, program in _PROGRAMS.items():
            if tuple(names[index : index + len(start)]) == start:
                arguments = words[index + len(start) :]
                yield replace(inner, words=arguments, program=program, is_dynamo_worker=name.startswith("dynamo."))
                return


def _script_of(name: str, path: str, process: Process) -> str | None:
    """Returns the script that a word runs: the text after `sh -c`, or a file that the deployment holds or mounts."""
    if name == "eval":
        return " ".join(process.words)
    if name in _SHELLS:
        for option, script in zip(process.words, process.words[1:], strict=False):
            if re.fullmatch(r"-[a-z]*c[a-z]*", option):
                return script
    if name.endswith(".sh") and (process.image or path in process.files):
        return process.read(path)
    return None


def _docker_run(process: Process, depth: int) -> list[Process]:
    """Reads the words after `docker run`. The container has only the variables that are passed to it."""
    words = list(process.words)
    environment: dict[str, str] = {}
    volumes: dict[str, str] = {}
    entrypoint: list[str] = []
    claims: list[str] = []
    has_unread_variables = False
    while words and words[0].startswith("-"):
        option = words.pop(0)
        if _DOCKER_SWITCHES.fullmatch(option):
            continue
        if match := re.fullmatch(r"(--[\w-]+)=(.*)|(-\w)=?(.+)", option, re.DOTALL):
            option, value = filter(lambda part: part is not None, match.groups())
        else:
            value = words.pop(0) if words else ""
        if option in ("-e", "--env"):
            name, equals, given = value.partition("=")
            environment[name] = given if equals else process.environment.get(name, mark(name))
        elif option == "--env-file":
            text = process.read(value)
            has_unread_variables |= text is None
            environment |= env_file(text or "")
        elif option in ("-v", "--volume"):
            volumes |= volume(value)
        elif option == "--entrypoint":
            entrypoint = value.split()
        elif option in ("-p", "--publish"):
            claims += published_port(value)
        elif option == "--gpus" and "device=" in value:
            claims += listed_gpus(value.partition("device=")[2].strip('"'))
    if not words:
        return []
    container = replace(
        process,
        image=words[0],
        words=[*entrypoint, *words[1:]],
        environment=environment,
        has_unread_variables=has_unread_variables,
        volumes=volumes,
        is_on_host=False,
        claims=claims if process.is_on_host else (),
    )
    found = container_processes(container, bool(entrypoint), depth)
    if not found and marked_names(words[0]):
        raise unresolved(words[0], f"{process.place}: the image")
    return found


def published_port(text: str) -> list[str]:
    """Reads `[ADDRESS:]HOST:CONTAINER`, and returns the claim on the host's port if that is one known port."""
    outside = text.rpartition(":")[0]
    return [f"port {outside}"] if re.fullmatch(r"([0-9.]+:)?[0-9]+", outside) else []


def listed_gpus(text: str) -> list[str]:
    """Reads a list such as `0,1`, and returns the claims on those GPUs that are known."""
    return [f"GPU {device}" for device in re.split(r"[, ]+", text) if re.fullmatch(r"[0-9]+|GPU-[0-9a-f-]+", device)]


def volume(text: str) -> dict[str, str]:
    """Reads `HOST:CONTAINER[:MODE]`, and returns the host's path by the container's."""
    host, *inside = text.split(":")
    return dict.fromkeys(inside[:1], host)


def env_file(text: str) -> dict[str, str]:
    """Reads the NAME=VALUE lines of a `.env` file."""
    lines = re.findall(r"""(?m)^[ \t]*(?:export +)?(\w+)[ \t]*=[ \t]*(?:"(.*?)"|'(.*?)'|(.*?))(?: +#.*| *)$""", text)
    return {name: "".join(value) for name, *value in lines}
