"""`testbed serve`."""

import sys
from typing import Any

import click

from testbed.cli.options import SettingsCommand
from testbed.config.settings import parse_settings
from testbed.errors import InputError


class _ServeCommand(SettingsCommand):
    """Says that an unknown flag is not supported, since it is likely to come from a `vllm serve` line."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            raise InputError(
                f"{error.option_name} is not supported. `testbed serve --help` lists the flags that are."
            ) from None


@click.command(cls=_ServeCommand)
@click.argument("name", metavar="MODEL", required=False)
def serve(values: dict[str, Any], as_json: bool, name: str | None) -> None:
    """Serve MODEL over OpenAI's API, on the real engine, or with --simulate on any GPU of the catalog."""
    if as_json:
        raise InputError("--json does not apply to `testbed serve`. Leave it out.")
    if name and values.get("model", name) != name:
        raise InputError("The model is named twice. Leave out --model.")
    if name:
        values = values | {"model": name}
    settings = parse_settings("serve", values)
    from testbed.studies import serve as serving

    is_healthy = serving.serve(settings)
    sys.exit(0 if is_healthy else 1)
