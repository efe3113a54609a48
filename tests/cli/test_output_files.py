"""Commands that write a file leave the user's own files, links and pipes in place."""

import json
import os
import stat
from pathlib import Path

import pytest

from testbed import simulate
from testbed.config.files import unused_path, writing
from tests.helpers import FIXED, run_cli


@pytest.fixture(scope="module")
def run_dir(tmp_path_factory):
    return simulate(**FIXED | {"out": tmp_path_factory.mktemp("runs")}, num_prompts=1, input_len=8, output_len=2).path


@pytest.mark.parametrize(("flags", "name"), [(["--perfetto"], "trace.json"), ([], "report.html")])
def test_a_default_name_replaces_no_file(capsys, run_dir, flags, name):
    Path(name).write_text("mine")
    done = run_cli(capsys, "report", run_dir, *flags)
    written = Path(name.replace(".", "-2."))
    assert (done.out, Path(name).read_text()) == (f"Wrote {written}\n", "mine")
    assert written.stat().st_size > 100


def test_a_link_to_nowhere_is_a_name_in_use():
    Path("trace.json").symlink_to("nowhere")
    Path("trace-2.json").mkdir()
    assert unused_path(Path("trace.json")) == Path("trace-3.json")


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_link_is_written_through(capsys, run_dir, link):
    Path("target").write_text("old")
    link("target", "link")
    assert run_cli(capsys, "report", "--perfetto", run_dir, "--out", "link").code == 0
    assert Path("link").samefile("target")
    assert json.loads(Path("target").read_text())["traceEvents"]


def test_a_fifo_is_written_through(capsys, run_dir):
    os.mkfifo("pipe")
    with os.fdopen(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        assert run_cli(capsys, "report", "--perfetto", run_dir, "--out", "pipe").code == 0
        assert json.load(reader)["traceEvents"]
    assert Path("pipe").is_fifo()


def test_a_link_to_a_stored_result_is_refused(capsys, run_dir):
    Path("link").symlink_to(run_dir / "run.json")
    done = run_cli(capsys, "report", "--perfetto", run_dir, "--out", "link")
    assert (done.code, "a stored result" in done.err) == (2, True)


def test_a_replaced_file_keeps_its_permissions():
    path = Path("private")
    path.touch(0o600)
    with writing(path) as file:
        file.write("new")
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == ("new", 0o600)


@pytest.mark.parametrize("name", ["target", "link"])
def test_a_failure_halfway_leaves_the_old_content(name):
    def write_half():
        with writing(Path(name)) as file:
            file.write("half")
            raise KeyboardInterrupt

    Path("target").write_text("old")
    Path("link").symlink_to("target")
    with pytest.raises(KeyboardInterrupt):
        write_half()
    assert Path("target").read_text() == "old"
    assert sorted(path.name for path in Path().iterdir()) == ["link", "target"]
