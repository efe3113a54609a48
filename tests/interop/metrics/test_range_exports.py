import json
from pathlib import Path

import pytest

from testbed.errors import InputError
from testbed.interop.importers.metrics import read_metrics
from testbed.studies.inputs import command_values
from tests.helpers import run_cli
from tests.interop.metrics.pages import EPOCH, FakePrometheus, FakeServer


def export_of(counts, step=60, prometheus=None, server=None, first=0, **labels):
    """A server that finishes each count of requests in one step. None is a step that was not scraped."""
    prometheus = prometheus or FakePrometheus()
    server = server or FakeServer(EPOCH - 999).serve(33)
    prometheus.scrape(server, first, **labels)
    for index, count in enumerate(counts, 1):
        if count is not None:
            prometheus.scrape(server.serve(count), first + index * step, **labels)
    return prometheus


def test_replicas_add_up_through_a_reset_and_a_gap():
    prometheus = export_of([60, None, None, 180, 60, 60], pod="a")
    export_of([30, 30], prometheus=prometheus, pod="b")
    # After its restart, its counters are above their old values at once.
    export_of([30] * 3, prometheus=prometheus, server=FakeServer(EPOCH + 125).serve(100), first=180, pod="b")
    observed = read_metrics(prometheus.save())
    assert (observed.period_s, observed.finished, observed.replicas, observed.restarts) == (360, 610, 2, 1)
    assert not observed.rate_is_lower_bound
    assert any("gaps of up to 180 s" in note for note in observed.notes)


def test_a_series_that_returns_late_after_a_restart_is_no_second_restart():
    prometheus = export_of([60])
    export_of([60] * 3, prometheus=prometheus, server=FakeServer(EPOCH + 61).serve(60), first=120)
    for name, values in (("http_requests_created", (EPOCH - 900, EPOCH + 290)), ("vllm:prompt_tokens_total", (900, 5))):
        prometheus.series[(("__name__", name),)] = [[EPOCH + 60, values[0]], [EPOCH + 300, values[1]]]
    observed = read_metrics(prometheus.save())
    assert (observed.request_rate, observed.restarts) == (1, 1)


def test_a_replica_that_replaces_another_is_not_a_second_one():
    prometheus = export_of([60] * 2, pod="a")
    export_of([60] * 2, prometheus=prometheus, server=FakeServer(EPOCH + 120).serve(60), first=180, pod="b")
    observed = read_metrics(prometheus.save())
    assert (observed.request_rate, observed.replicas) == (1, 1)


def test_a_server_that_is_scraped_late_brings_none_of_its_past():
    prometheus = export_of([60] * 4, pod="a")
    export_of([60] * 2, prometheus=prometheus, server=FakeServer(EPOCH - 999).serve(500), first=120, pod="b")
    observed = read_metrics(prometheus.save())
    assert (observed.finished, observed.replicas, observed.mean_replicas) == (360, 2, 1.5)


def test_a_simulation_takes_the_mean_rate_and_a_plan_the_peak(capsys):
    name = export_of([60] * 15 + [300] * 5).save()
    assert [rate for _, rate in read_metrics(name).rate_over_time] == [1] * 15 + [5] * 5
    rates = [
        command_values(command, None, {"metrics": name}).get("request_rate") for command in ("sim", "plan", "tune")
    ]
    assert rates == [2, 5, None]
    assert command_values("plan", None, {"metrics": name, "request_rate": 9})["request_rate"] == 9
    assert "own times" in run_cli(capsys, "plan", "--metrics", name, "--duration", "1h").err
    assert read_metrics(export_of([55, 70, 60, 55] * 5).save()).peak_request_rate == 1


def test_every_container_of_the_same_series_reads_alike():
    prometheus = export_of([60, 90, 30], instance="a:8000")
    result = prometheus.response()["data"]["result"]
    halves = [prometheus.response(lambda name, wanted=wanted: ("bucket" in name) == wanted) for wanted in (True, False)]
    dump = [
        "{" + ", ".join(f'{name}="{text}"' for name, text in series["metric"].items()) + f"}} {value} {time * 1000}"
        for series in result
        for time, value in series["values"]
    ]
    texts = [json.dumps(result), json.dumps(halves), "\n".join(map(json.dumps, halves)), "\n".join(dump)]
    texts.append(json.dumps(result).replace("vllm:", "vllm_"))
    expected = read_metrics(prometheus.save())
    for text in texts:
        Path("other").write_text(text)
        assert read_metrics("other") == expected
    assert read_metrics(["range.json", "other"]) == expected


def test_one_of_several_models_is_chosen_by_name():
    prometheus = export_of([60], server=FakeServer(model="org/Small").serve(1), pod="a")
    name = export_of([120], prometheus=prometheus, server=FakeServer(model="big").serve(1), pod="b").save()
    with pytest.raises(InputError, match=r"big, org/Small\. Name one with --metrics-model"):
        read_metrics(name)
    assert read_metrics(name, settings={"model": "small"}).request_rate == 1
    observed = read_metrics(name, settings={"model": "small", "metrics_model": "big"})
    assert (observed.request_rate, observed.replicas) == (2, 1)


def disaggregated_export(prefilled, decoded):
    """As under vLLM's proxy: a prefill server answers with one token, and a decode server finds every prompt cached."""
    prometheus = FakePrometheus()
    sides = {"prefill": (prefilled, 1, 0.5), "decode": (decoded, 40, 1.0)}
    for pod, (count, output, hit_rate) in sides.items():
        server = FakeServer(EPOCH - 999).serve(1, output=output)
        prometheus.scrape(server, 0, pod=pod)
        prometheus.scrape(server.serve(count, output=output, hit_rate=hit_rate), 60, pod=pod)
    return prometheus.save()


def test_prefill_and_decode_servers_count_each_request_once():
    observed = read_metrics(disaggregated_export(122, 120))
    assert (observed.request_rate, observed.output_tokens.mean, observed.prefix_hit_rate) == (2, 40, 0.5)
    assert (observed.replicas, observed.prefill_servers) == (1, 1)


def test_sides_that_served_other_requests_are_refused():
    with pytest.raises(InputError, match="counted twice"):
        read_metrics(disaggregated_export(60, 120))


def test_a_disaggregated_fleet_is_not_taken_for_its_decode_side(capsys):
    export = disaggregated_export(120, 120)
    with pytest.raises(InputError, match="--prefill-replicas"):
        command_values("sim", None, {"metrics": export})
    values = command_values("sim", None, {"metrics": export, "prefill_replicas": 1, "decode_replicas": 1})
    assert values["request_rate"] == 2
    result = run_cli(capsys, "advise", "--metrics", export, "--slo", "p99_ttft<1s")
    assert result.code == 2
    assert "--prefill-replicas 1 --decode-replicas 1" in result.err


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        (
            {"status": "success", "data": {"result": [{"metric": {"pod": "a"}, "values": [[1, "0.5"]]}]}},
            "without metric names",
        ),
        ({"status": "success", "data": {"resultType": "matrix", "result": []}}, "no metrics"),
        ({"status": "error", "error": "too many points"}, "an error from"),
        ([{"metric": {"__name__": "vllm:num_requests_running"}, "values": [[1, "2"], [2, "2"]]}], "nothing counts"),
        ([{"metric": {"__name__": "vllm:request_success_total"}, "values": 7}], "not an answer"),
    ],
)
def test_another_answer_gets_the_query_to_run(document, cause):
    Path("answer").write_text(json.dumps(document))
    with pytest.raises(InputError, match=rf"{cause}.*query_range.*__name__=~"):
        read_metrics("answer")
