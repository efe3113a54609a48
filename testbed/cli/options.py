"""Flags, made from the settings' definitions."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, get_args, get_origin

import click
from click.core import ParameterSource
from pydantic.fields import FieldInfo

from testbed.cli.output import only_json
from testbed.config.fields import SINGLE_RUNS, Flag, listed, pairs
from testbed.config.layers import load_values
from testbed.config.settings import REPEATABLE_SETTINGS, Settings, canonical, definitions, flag_name
from testbed.errors import InputError


class SettingsCommand(click.Command):
    """A command that takes the settings. Its function gets their values, still unchecked, and whether to print JSON."""

    def __init__(self, name: str, callback: Callable[..., None], params: list[click.Parameter], **kwargs: Any) -> None:
        self._groups: dict[str, list[click.Parameter]] = {}
        for setting, field, flag in definitions():
            # Another command's flag is accepted here only to be refused with a reason.
            offered = name in flag.commands
            if any(flag_name(setting) in param.opts for param in params):
                continue
            option = option_for(setting, field, flag)
            option.hidden = not offered
            self._groups.setdefault(flag.group, []).append(option)
        self._groups["Output"] += [
            click.Option(["--json", "as_json"], is_flag=True, help="Print one JSON object a line, and nothing else."),
            click.Option(["--config"], metavar="FILE", help="YAML file of these settings, or a stored run to repeat."),
            *params,
        ]
        if name in SINGLE_RUNS:
            grid_help = (
                "Any flag takes a list, as in --scheduler fcfs,sjf. For a switch, --slo or --fail-at, list here."
            )
            self._groups["Output"].append(click.Option(["--grid"], multiple=True, metavar="NAME=A,B", help=grid_help))

        def invoke(as_json: bool, config: str | None, grid: tuple[str, ...] = (), **values: Any) -> None:
            context = click.get_current_context()
            own = {key: values.pop(key) for key in list(values) if key not in Settings.model_fields}
            given = {k: v for k, v in values.items() if context.get_parameter_source(k) is ParameterSource.COMMANDLINE}
            values = load_values(name, config, _with_grid(given, grid))
            with only_json(as_json):
                callback(values, as_json, **own)

        options = [option for group in self._groups.values() for option in group]
        super().__init__(name, callback=invoke, params=options, **kwargs)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """As with vLLM, several adapters may follow one --lora-modules."""
        spelled: list[str] = []
        for word in args:
            goes_on = spelled[-2:-1] == ["--lora-modules"] and re.match(r"[^-].*=|\{", word)
            spelled += ["--lora-modules", word] if goes_on else [word]
        return super().parse_args(ctx, spelled)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, options in self._groups.items():
            if rows := [row for option in options if (row := option.get_help_record(ctx))]:
                with formatter.section(title):
                    formatter.write_dl(rows)


def _with_grid(given: dict[str, Any], grid: tuple[str, ...]) -> dict[str, Any]:
    try:
        axes = canonical(pairs(grid))
    except ValueError as error:
        raise InputError(f"--grid: {error}.") from None
    for name in sorted(axes.keys() & {*REPEATABLE_SETTINGS}):
        if name not in ("slo", "fail_at"):
            raise InputError(f"--grid: put the list inside {flag_name(name)} itself, as in NAME=A,B.")
        given = given | {name: [[*given.get(name, ()), each] for each in listed(axes.pop(name))]}
    if parameters := {key: axes.pop(key) for key in list(axes) if "." in key}:
        given = given | {"policy_param": (*given.get("policy_param", ()), parameters)}
    if both := given.keys() & axes.keys():
        raise InputError(f"{flag_name(min(both))} is given twice, once in --grid. Keep one.")
    return given | axes


def option_for(name: str, field: FieldInfo, definition: Flag) -> click.Option:
    """Values stay text here, so that flags, YAML and Python are all checked in one place."""
    flag, kind, default, help_text = flag_name(name), field.annotation, field.default, field.description or ""
    kinds = {getattr(option, "__origin__", option) for option in (kind, *get_args(kind))}
    if default not in (None, ()):
        help_text += f" Default: {('on' if default else 'off') if isinstance(default, bool) else default}."
    if bool in kinds:
        return click.Option([f"{flag}/--no-{flag[2:]}", name], default=None, help=help_text)
    metavar = definition.metavar or ("N" if int in kinds else "X" if float in kinds else "NAME")
    bare = [get_args(one)[0] if get_origin(one) is Annotated else one for one in (kind, *get_args(kind))]
    if choices := next((get_args(one) for one in bare if get_origin(one) is Literal), None):
        help_text = f"{help_text} One of {', '.join(choices)}."
    return click.Option(
        [flag, *definition.aliases, name],
        multiple=get_origin(kind) is tuple or name in ("policy_param", "lora_modules"),
        metavar=metavar,
        help=help_text,
    )
