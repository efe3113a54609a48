"""Flags, made from the settings' definitions."""

from collections.abc import Callable
from typing import Any, Literal, get_args, get_origin

import click
from click.core import ParameterSource

from testbed.config.files import load_settings
from testbed.config.settings import Settings, definitions, flag_name

_METAVARS = {
    "trace": "FILE",
    "profile": "FILE",
    "out": "DIR",
    "step_time": "TIME",
    "request_rate": "RATE",
    "slo": "LIMIT",
}


class SettingsCommand(click.Command):
    """A command that takes the settings. Its function gets them parsed, and whether to print JSON."""

    def __init__(self, name: str, callback: Callable[..., None], params: list[click.Parameter], **kwargs: Any) -> None:
        self._groups: dict[str, list[click.Parameter]] = {}
        for setting, field, flag in definitions():
            # Another command's flag is accepted here only to be refused with a reason.
            offered = name in flag.commands
            if any(flag_name(setting) in param.opts for param in params):
                continue
            option = _option(setting, field.annotation, field.default, field.description or "", flag.aliases)
            option.hidden = not offered
            self._groups.setdefault(flag.group, []).append(option)
        self._groups["Output"] += [
            click.Option(["--json", "as_json"], is_flag=True, help="Print one JSON object a line, and nothing else."),
            click.Option(["--config"], metavar="FILE", help="YAML file of these settings, or a stored run to repeat."),
            *params,
        ]

        def invoke(as_json: bool, config: str | None, **values: Any) -> None:
            context = click.get_current_context()
            own = {key: values.pop(key) for key in list(values) if key not in Settings.model_fields}
            given = {k: v for k, v in values.items() if context.get_parameter_source(k) is ParameterSource.COMMANDLINE}
            callback(load_settings(name, config, given), as_json, **own)

        options = [option for group in self._groups.values() for option in group]
        super().__init__(name, callback=invoke, params=options, **kwargs)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, options in self._groups.items():
            if rows := [row for option in options if (row := option.get_help_record(ctx))]:
                with formatter.section(title):
                    formatter.write_dl(rows)


def _option(name: str, kind: Any, default: Any, help_text: str, aliases: tuple[str, ...]) -> click.Option:
    """Values stay text here, so that flags, YAML and Python are all checked in one place."""
    flag = flag_name(name)
    kinds = {getattr(option, "__origin__", option) for option in (kind, *get_args(kind))}
    if default not in (None, ()):
        help_text += f" Default: {('on' if default else 'off') if isinstance(default, bool) else default}."
    if bool in kinds:
        return click.Option([f"{flag}/--no-{flag[2:]}", name], default=None, help=help_text)
    metavar = _METAVARS.get(name, "N" if int in kinds else "X" if float in kinds else "NAME")
    if choices := next((get_args(one) for one in (kind, *get_args(kind)) if get_origin(one) is Literal), None):
        help_text = f"{help_text} One of {', '.join(choices)}."
    return click.Option([flag, *aliases, name], multiple=get_origin(kind) is tuple, metavar=metavar, help=help_text)
