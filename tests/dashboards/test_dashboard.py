import json
import re
import subprocess
import sys
import urllib.request

from testbed import simulate
from testbed.dashboards.curves import curves_figure, group_runs
from tests.helpers import run_cli, write_mooncake


def test_each_configuration_is_one_line_of_stored_figures_in_order_of_load():
    small = simulate(request_rate=[30, 5, 200], max_num_batched_tokens=256, slo="p99_ttft<300ms")
    large = simulate(request_rate=[5, 30])
    figure = curves_figure(group_runs(small + large), "ttft", "p99", "output_throughput")
    assert [line.name.partition(", ")[2] for line in figure.data] == [
        "max_num_batched_tokens=256, max_num_seqs=256",
        "max_num_batched_tokens=8192, max_num_seqs=1024",
    ]
    in_order = [small[1].summary, small[0].summary, small[2].summary]
    assert list(figure.data[0].x) == [summary["output_throughput"] for summary in in_order]
    assert list(figure.data[0].y) == [summary["p99_ttft_ms"] for summary in in_order]
    assert figure.data[0].marker.symbol == ("circle", "circle", "circle-open")
    assert "simulated" in figure.data[0].name
    assert [shape.y0 for shape in figure.layout.shapes] == [300]


def test_a_file_name_stays_text_in_the_legend(tmp_path):
    runs = [simulate(trace=write_mooncake(tmp_path / name, [(0, 8, 2)])) for name in ("<b>x", "y")]
    assert "&lt;b&gt;x" in curves_figure(group_runs(runs), "e2e", "p99", "request_throughput").data[0].name


def test_the_command_serves_stored_runs_on_loopback_and_names_a_port_in_use(capsys, tmp_path):
    run = simulate(request_rate=5, num_prompts=50)
    (tmp_path / "runs/torn").mkdir()
    (tmp_path / "runs/torn/run.json").write_text("{")
    command = [sys.executable, "-m", "testbed", "dashboard", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url, port = re.search(r"(http://127\.0\.0\.1:(\d+))", server.stdout.readline()).groups()
            choices = {"metric": "e2e", "statistic": "mean", "throughput": "request_throughput"}
            body = {
                "output": "..curves.figure...notes.children..",
                "outputs": [{"id": "curves", "property": "figure"}, {"id": "notes", "property": "children"}],
                "inputs": [{"id": name, "property": "value", "value": value} for name, value in choices.items()],
            }
            request = urllib.request.Request(
                f"{url}/_dash-update-component", json.dumps(body).encode(), {"Content-Type": "application/json"}
            )
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            page = json.load(opener.open(request, timeout=30))["response"]
            busy = run_cli(capsys, "dashboard", "--port", port)
        finally:
            server.terminate()
    assert page["curves"]["figure"]["data"][0]["y"] == [run.summary["mean_e2el_ms"]]
    assert "torn/run.json is damaged" in json.dumps(page["notes"])
    assert (busy.code, "--port" in busy.err) == (2, True)
