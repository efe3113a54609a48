import signal
import subprocess
import sys

import pytest

from testbed.cli.signals import termination_as_ctrl_c
from tests.serving.servers import eventually, is_alive


@pytest.fixture(autouse=True)
def default_handlers():
    before = {number: signal.signal(number, signal.SIG_DFL) for number in (signal.SIGTERM, signal.SIGHUP)}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_interrupts_once_so_that_the_clean_up_can_finish(number):
    with termination_as_ctrl_c():
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(number)
        signal.raise_signal(number)
    assert signal.getsignal(number) == signal.SIG_DFL


def test_nohup_is_respected():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with termination_as_ctrl_c():
        assert signal.getsignal(signal.SIGHUP) == signal.SIG_IGN


BUSY_POOL = """
import os, time
from testbed.studies.search.workers import workers

def job(_):
    os.write(1, b"%d\\n" % os.getpid())
    time.sleep(600)

with workers(2) as pool:
    list(pool.map(job, [1, 2]))
"""


def test_workers_end_when_their_parent_is_killed():
    command = [sys.executable, "-c", BUSY_POOL]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as parent:
        worker = int(parent.stdout.readline())
        parent.kill()
    eventually(lambda: not is_alive(worker))


def test_sigterm_ends_a_dashboard_that_a_shell_started_in_the_background():
    command = ["sh", "-c", 'trap "" INT; exec "$0" -m testbed dashboard --port 0', sys.executable]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as dashboard:
        try:
            assert dashboard.stdout.readline().startswith("Dashboard at")
            dashboard.terminate()
            dashboard.wait(30)
        finally:
            dashboard.kill()
    assert dashboard.returncode in (0, 128 + signal.SIGINT)
