"""`testbed policies`."""

import inspect
from collections.abc import Iterator
from typing import Any

import click

from testbed.cli.output import print_json
from testbed.config.settings import json_value
from testbed.errors import InputError
from testbed.policy.plugins.built_in import BUILT_IN, KINDS


@click.group(invoke_without_command=True)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object for each policy.")
@click.pass_context
def policies(context: click.Context, as_json: bool) -> None:
    """List the built-in and installed policies with their parameters, or check one of your own."""
    if context.invoked_subcommand:
        if as_json:
            raise InputError("--json applies to the list of policies, not to a check. Leave it out.")
        return
    entries = list(_entries())
    if as_json:
        for entry in entries:
            print_json(entry)
        return
    from testbed.cli.render.terminal import say, show_list

    for kind in KINDS:
        say(f"--{kind}", "bold")
        show_list([(entry["name"], _text(entry)) for entry in entries if entry["kind"] == kind])
    say("Set a parameter with --policy-param KIND.NAME=VALUE. Any of these flags also takes FILE.py:Class.")


def _check(**given: Any) -> None:
    from testbed.cli.render.terminal import say
    from testbed.studies.validation.conformance import check_policy

    heading, *held = check_policy(**{name: value for name, value in given.items() if value})
    say(heading, "bold green")
    for line in held:
        say(f"  {line}")


policies.add_command(
    click.Command(
        "check",
        callback=_check,
        params=[
            *(click.Option([f"--{kind}"], metavar="FILE.py:Class") for kind in KINDS),
            click.Option(["--policy-param"], multiple=True, metavar="KIND.NAME=VALUE"),
        ],
        help="Run a policy through random cases, and check its contract. Exits with 1 at the first fault.",
    )
)


def _entries() -> Iterator[dict[str, Any]]:
    from testbed.policy.plugins.loading import installed
    from testbed.policy.plugins.parameters import REQUIRED
    from testbed.policy.plugins.registry import PolicySpec

    for kind in KINDS:
        for name in dict.fromkeys([*BUILT_IN[kind], *installed(kind)]):
            try:
                choice = PolicySpec.named(kind, name)
            except InputError as error:
                yield {"kind": kind, "name": name, "description": str(error), "oracle": None, "parameters": {}}
                continue
            parameters = {
                key: {
                    "default": None if own.default is REQUIRED else json_value(own.default),
                    "choices": json_value(own.choices) or None,
                    "search": [own.search.low, own.search.high] if own.search else None,
                }
                for key, own in choice.parameters.items()
            }
            description = " ".join(inspect.cleandoc(choice.policy.__doc__ or "").split())
            yield {
                "kind": kind,
                "name": name,
                "description": description,
                "oracle": choice.is_oracle,
                "parameters": parameters,
            }


def _text(entry: dict[str, Any]) -> str:
    lines = [entry["description"] + " It is an oracle, for the simulator only." * bool(entry["oracle"])]
    for name, own in entry["parameters"].items():
        default = "" if own["default"] is None else f"={own['default']}"
        choices = f" (one of {', '.join(map(str, own['choices']))})" if own["choices"] else ""
        lines.append(f"  {entry['kind']}.{name}{default}{choices}")
    return "\n".join(lines)
