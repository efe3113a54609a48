"""`testbed calibrate`."""

from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from testbed.cli.options import SettingsCommand
from testbed.cli.output import print_json, progress_bar
from testbed.config.files import unused_path
from testbed.config.settings import parse_settings
from testbed.errors import InputError

if TYPE_CHECKING:
    from testbed.cost.profile import Profile

# A fit is called poor if its median error on the held-out points is above this share.
_POOR_ERROR = 0.3


@click.command(cls=SettingsCommand)
@click.option(
    "--from",
    "sources",
    multiple=True,
    type=Path,
    metavar="PATH...",
    help="Fit measured runs: those of `testbed real`, a table of runs, or results of `vllm bench serve`.",
)
@click.argument("more_sources", nargs=-1, type=Path, metavar="")
@click.option(
    "--out", "target", type=Path, metavar="FILE", help="Where to write the profile. Default: a new file here."
)
def calibrate(
    values: dict[str, Any],
    as_json: bool,
    sources: tuple[Path, ...],
    more_sources: tuple[Path, ...],
    target: Path | None,
) -> None:
    """Fit a cost profile for --profile, by timing the real engine or the server at --url, or from measured runs."""
    from testbed.cost.profile import write_profile
    from testbed.studies.calibration.calibrate import calibrate as fit_profile

    if more_sources and not sources:
        raise InputError(f"Put --from before {more_sources[0]}.")
    settings = parse_settings("calibrate", values)
    path = _profile_path(target)
    with progress_bar() as report:
        profile, warnings = fit_profile(settings, [*sources, *more_sources], report)
    if path.is_dir():
        path = unused_path(path / f"profile-{datetime.now():%Y%m%d-%H%M%S}.json")
    write_error = None
    try:
        write_profile(profile, path)
    except InputError as error:
        # The fit may have taken minutes of measuring, so it is still shown.
        write_error = error
    warnings += _accuracy_warnings(profile)
    written = None if write_error else str(path)
    if as_json:
        print_json({"profile": written, **profile.model_dump(), "warnings": warnings})
    else:
        _show_fit(profile, warnings, written)
    if write_error:
        raise write_error


def _accuracy_warnings(profile: "Profile") -> list[str]:
    if not profile.held_out:
        return ["There was too little data to leave any out, so this profile's error is unknown."]
    if poor := [key for key, error in profile.held_out.items() if error["median"] > _POOR_ERROR]:
        return [f"The fit is poor on {' and '.join(poor)}. Check that the flags describe the measured server."]
    return []


def _show_fit(profile: "Profile", warnings: list[str], path: str | None) -> None:
    from testbed.cli.render.terminal import say, show_table, show_warnings
    from testbed.cost.profile import DeviceProfile
    from testbed.results.report.text import percent

    say(f"Fitted to {profile.fitted_to}.", "bold")
    if isinstance(profile, DeviceProfile) and not profile.async_scheduling:
        say("It is simulated without async scheduling.")
    if profile.held_out:
        rows = [
            [key, f"{error['count']:,.0f}", percent(error["median"]), percent(error["p90"])]
            for key, error in profile.held_out.items()
        ]
        show_table(["Left out of the fit", "Points", "Median error", "p90 error"], rows)
    show_warnings(warnings)
    if path:
        say(f"Use it with: testbed sim --profile {path}")


def _profile_path(target: Path | None) -> Path:
    """Returns the file or folder to write the profile to.

    Raises `InputError`, before the long part, if the profile could not be written or would replace another file.
    """
    from testbed.cost.profile import read_profile
    from testbed.results.storage.store import prepare

    path = (target or Path()).expanduser().absolute()
    if path.is_dir():
        prepare(path)
    elif not path.exists():
        prepare(path.parent)
    elif path.is_file() and path.stat().st_size:
        try:
            read_profile(path)
        except InputError:
            raise InputError(f"--out {path}: that file is not a profile, and is left as it is. Name another.") from None
    return path
