"""Prints `reference.md` from the commands' and settings' definitions: `make reference`."""

from collections.abc import Iterator

import click

from testbed.cli.main import cli
from testbed.cli.options import option_for
from testbed.config.settings import OF_ANY_SERVER, Settings, definitions, flag_name

_HEAD = """# Reference

`make reference` writes this page from the definitions in `testbed/config/groups/`. A flag's name with underscores is
its key in a `--config` file and its argument in Python. `llm` stands for `testbed.LLM`. `testbed policies` lists the
policies' parameters.
"""


def commands(group: click.Group = cli, prefix: str = "") -> Iterator[tuple[str, click.Command]]:
    for name, command in sorted(group.commands.items()):
        yield prefix + name, command
        if isinstance(command, click.Group):
            yield from commands(command, f"{prefix}{name} ")


def _row(*cells: str) -> str:
    return "| " + " | ".join(" ".join(cell.split()).replace("|", "\\|").replace("<", "&lt;") for cell in cells) + " |"


def _spelled(option: click.Parameter) -> str:
    value = "" if getattr(option, "is_flag", False) else f" {option.metavar or option.type.name.upper()}"
    return "`" + ", ".join([*option.opts, *option.secondary_opts]) + value + "`"


def lines() -> Iterator[str]:
    yield from (_HEAD, "## Commands\n", _row("Command", "Job", "Flags besides the settings"), _row(*["---"] * 3))
    for name, command in commands():
        own = [
            each for each in command.params if isinstance(each, click.Option) and each.name not in Settings.model_fields
        ]
        yield _row(
            f"`{name}`", (command.help or "").partition("\n\n")[0], " ".join(f"`{each.opts[0]}`" for each in own)
        )
    for group in dict.fromkeys(flag.group for _, _, flag in definitions()):
        yield from (f"\n## {group}\n", _row("Flag", "Meaning", "Taken by"), _row(*["---"] * 3))
        for name, field, flag in definitions():
            if flag.group == group:
                option = option_for(name, field, flag)
                needs = " or ".join(f"`{flag_name(need).replace('=', ' ')}`" for need in flag.needs)
                needs += ", except in `serve`" * (name in OF_ANY_SERVER)
                meaning = f"{option.help}{f' Needs {needs}.' * bool(needs)}"
                yield _row(_spelled(option), meaning, ", ".join(dict.fromkeys(flag.commands)))


if __name__ == "__main__":
    print(*lines(), sep="\n")
