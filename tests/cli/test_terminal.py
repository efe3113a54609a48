"""Users' text reaches the terminal as text."""

import json
import shutil
from pathlib import Path

import pytest

from testbed import simulate
from testbed.results.report.text import printable
from tests.helpers import run_cli

NAME = "a\x1b[2J\x9b\r\u202e[bold]é"
SHOWN = r"a\x1b[2J\x9b\r\u202e[bold]é"


def write_tenants(*names):
    rows = [
        {"timestamp": 1000 * at, "input_length": 8, "output_length": 2, "tenant": name} for at, name in enumerate(names)
    ]
    Path("t.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.mark.parametrize("command", [["workload"], ["sim"], ["sim", "--max-num-seqs", "1,2"]])
def test_a_tenants_name_is_shown_on_one_line_as_it_is_spelt(capsys, command):
    write_tenants(f"{NAME}\nz", "other")
    assert rf"{SHOWN}\nz" in run_cli(capsys, *command, "--trace", "t.jsonl", "--trace-time-unit", "ms").out


@pytest.mark.parametrize(
    "arguments",
    [["sim", "--trace", NAME], ["sim", "--scheduler", NAME], ["report", NAME], ["compare", "a", "b", NAME]],
)
def test_an_error_spells_out_control_characters(capsys, arguments):
    done = run_cli(capsys, *arguments)
    assert (done.code, SHOWN in done.err, "\x9b" in done.err) == (2, True, False)


def test_folder_and_file_names_are_spelt_out(capsys):
    assert SHOWN in run_cli(capsys, "sim", "--num-prompts", 1, "--out", NAME).out
    damaged = shutil.copytree(simulate(num_prompts=1).path, Path("runs", NAME))
    (damaged / "run.json").write_text("{")
    done = run_cli(capsys, "report", "runs", "--out", f"{NAME}.html")
    assert (SHOWN in done.out, SHOWN in done.err) == (True, True)


def test_other_scripts_and_emoji_are_left_alone():
    text = "客户 שלום 👩\u200d💻 C:\\runs"
    assert printable(text) == text
