"""A wheel and a git URL give the same working commands as the checkout."""

import json
import os
import shutil
import site
import subprocess
import sys

import pytest

from tests.helpers import ROOT
from tests.real.tiny import make_tiny_llama


def call(*command, **options):
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_the_commands_run_from_an_install_outside_the_checkout(tmp_path):
    copy, target, from_git = tmp_path / "copy", tmp_path / "installed", tmp_path / "from_git"
    for name in call("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name, follow_symlinks=False)
    for step in ("init", "add -A", "-c user.name=test -c user.email=test@localhost commit -m copy"):
        call("git", *step.split(), cwd=copy)
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, copy)
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--no-compile"]
    call(*pip, "--target", target, next(tmp_path.glob("*.whl")))
    call(*pip, "--target", from_git, f"git+{copy.as_uri()}")
    call("diff", "--recursive", target / "testbed", from_git / "testbed")
    call("diff", "--recursive", target / "testbed", copy / "testbed")
    shutil.rmtree(copy)
    assert {path.name for path in target.iterdir() if "dist-info" not in path.name} == {"bin", "testbed"}

    # Without `site`, the editable install of the checkout is not on the path.
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(target), *site.getsitepackages()])}

    def testbed(arguments):
        return json.loads(call(sys.executable, "-S", target / "bin/testbed", *arguments.split(), "--json", env=env))

    make_tiny_llama(tmp_path / "tiny")
    assert testbed("sim --num-prompts 5")["completed"] == 5
    # The CPU's kernels would compile again here. The comparison above shows that they are installed.
    load = "--num-prompts 2 --input-len 8 --output-len 2"
    assert testbed(f"real --model tiny --attention-backend reference {load}")["completed"] == 2
    assert testbed("tune --slo p99_e2e:500ms --trials 1 --num-prompts 400")["feasible"]
    call(sys.executable, "-S", target / "bin/testbed", "report", "runs", env=env)
    assert "prefers-color-scheme" in (tmp_path / "report.html").read_text()
    assert (target / "testbed/dashboards/assets/view.js").exists()
    script = "import pathlib, testbed.dashboards.app as d; print(d.__file__, d.make_app(pathlib.Path('runs')).title)"
    assert call(sys.executable, "-S", "-c", script, env=env).startswith(str(target))
