"""Whatever a file or a flag holds gives settings, or an error that names it."""

from pathlib import Path

import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st

from testbed import InputError
from testbed.config.grid import SettingsGrid
from testbed.config.layers import load_values
from testbed.config.settings import Settings, flag_name, parse_settings
from testbed.policy.plugins.registry import PolicySpecs

WORDS = st.sampled_from(
    [
        *(
            "",
            " ",
            "0",
            "-1",
            "1e400",
            "nan",
            "inf",
            "9" * 5000,
            "1,2",
            ",",
            "1-",
            "5-1",
            "10ms",
            "1e9h",
            "0:1",
            "a=b",
            "=",
        ),
        *(
            "{",
            "{}",
            '{"a": [1]}',
            "tp=0",
            "a=1,2",
            "lognormal:1:",
            "\0",
            "\ud800",
            "~x",
            "²",
            "p99_ttft<",
            "x.py:",
            "name=",
        ),
    ]
)
SCALARS = WORDS | st.text(max_size=8) | st.integers() | st.floats() | st.booleans() | st.none() | st.dates()
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(SCALARS, inner, max_size=2), max_leaves=4
)
PIECES = [
    "gpu",
    "seed",
    "slo",
    "config",
    "format_version",
    ": ",
    "\n",
    "- ",
    "&a ",
    "*a",
    "<<",
    "? ",
    "[",
    "]",
    "{",
    "}",
    ",",
]
PIECES += [
    '"',
    "1",
    "!!set ",
    "!!binary ",
    "!!int ",
    "!!float ",
    "!!bool ",
    "!!timestamp ",
    "2025-13-01",
    "---",
    "\t",
    "\0",
    "0x_",
    "=",
]


def settles(command, values):
    try:
        return (
            SettingsGrid(command, values, PolicySpecs).points()
            if command == "sim"
            else [parse_settings(command, values)]
        )
    except InputError as error:
        assert 10 < len(str(error)) < 2000
        return str(error)


@pytest.mark.parametrize("command", ["sim", "serve", "tune"])
@settings(max_examples=40)
@given(VALUES)
def test_any_value_of_each_setting(command, value):
    for name in Settings.model_fields:
        assert settles(command, {name: value}), flag_name(name)


@settings(max_examples=400)
@given(
    st.binary() | st.lists(st.sampled_from(PIECES), max_size=10).map("".join).map(str.encode),
    st.sampled_from(["yaml", "json"]),
)
@example(b"slo: &a [*a]", "yaml")
@example(b"pool: &a [*a]", "yaml")
@example(b"policy_param: &a [*a]", "yaml")
@example(b"seed: !!bool x", "yaml")
@example(b"seed: !!timestamp x", "yaml")
@example(b"seed: !!int ''", "yaml")
@example(b"[" * 5000, "yaml")
@example(
    b"a: &a [1,1,1,1,1,1,1,1,1]\n"
    + b"".join(b"%c: &%c [%s]\n" % (n + 1, n + 1, b"*%c," % n * 9) for n in range(97, 110))
    + b"slo: *n",
    "yaml",
)
def test_any_bytes_in_a_file(content, suffix):
    (path := Path(f"settings.{suffix}")).write_bytes(content)
    try:
        values = load_values("sim", path, {})
    except InputError as error:
        assert "--" in str(error)
    else:
        assert settles("sim", values)


@given(
    st.dictionaries(st.sampled_from(["trace", "scheduler", "pool", "prefill_config", "seed"]), VALUES), VALUES, VALUES
)
def test_any_content_of_a_stored_run(config, policies, pools):
    run = {"format_version": 1, "config": config, "policies": {"scheduler": policies}, "pools": pools}
    Path("run.yaml").write_text(yaml.safe_dump(run, sort_keys=False))
    try:
        assert isinstance(load_values("sim", "run.yaml", {}), dict)
    except InputError as error:
        assert "--" in str(error)
