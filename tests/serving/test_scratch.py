import subprocess
import sys

from testbed.serving.scratch import scratch_folder
from tests.serving.servers import eventually

HOLDER = """
import pathlib, time
from testbed.serving.scratch import scratch_folder
with scratch_folder("kv", pathlib.Path.cwd()) as folder:
    (folder / "entry").write_text("KV")
    print(flush=True)
    time.sleep(60)
"""


def test_a_killed_process_leaves_no_folder(tmp_path):
    with subprocess.Popen([sys.executable, "-c", HOLDER], stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        assert list(tmp_path.glob("*/entry"))
        holder.kill()
    eventually(lambda: not list(tmp_path.iterdir()))


def test_only_abandoned_folders_are_swept(tmp_path):
    (users := tmp_path / "testbed-kv-mine").mkdir()
    with scratch_folder("kv", tmp_path) as in_use:
        (tmp_path / "testbed-kv-abc.scratch/entries").mkdir(parents=True)
        with scratch_folder("kv", tmp_path) as second:
            assert set(tmp_path.iterdir()) == {users, in_use, second}
    assert list(tmp_path.iterdir()) == [users]
