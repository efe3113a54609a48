import json

import numpy as np
import pytest

from testbed import InputError, simulate
from tests.helpers import FIXED, engine_config, run_cli, serve, times_ms, workload_of

# Of rank 16 on every linear layer of Llama-3.1-8B, as PEFT counts them.
PARAMETERS = 41_943_040


@pytest.mark.parametrize(("slots", "ends_ms"), [(1, [50, 100, 50, 50, 150]), (2, [50, 50, 50, 50, 100])])
def test_a_request_whose_adapter_has_no_slot_is_overtaken_and_keeps_its_turn(slots, ends_ms):
    workload = workload_of([(0, 4, 5)] * 5, adapter=np.array([1, 2, 1, 0, 3]), adapter_names=("", "a", "b", "c"))
    records = serve(workload, engine_config(max_loras=slots, async_scheduling=False))
    assert times_ms(records, "finish") == ends_ms


def test_loading_an_adapter_takes_its_size_over_the_host_link_once():
    load = {"num_prompts": 2, "output_len": 1, "max_concurrency": 1, **FIXED}
    run = simulate(lora_modules="a=16", host_link_gb_s=10, **load)
    assert list(run.requests.ttft_ms) == pytest.approx([10 + 2 * PARAMETERS / 1e7, 10])


def test_adapters_take_memory_and_time_and_more_slots_serve_more(capsys):
    load = "--num-prompts 200 --request-rate 20 --block-size 16 --json"
    (plain,) = map(json.loads, run_cli(capsys, "sim", *load.split()).out.splitlines())
    adapted = f"--lora-modules a-1=16 b=16 --lora-modules c=16 d=8 --max-loras 1,4 {load}"
    one, four = map(json.loads, run_cli(capsys, "sim", *adapted.split()).out.splitlines())
    block_bytes = 16 * plain["kv_bytes_per_token"]
    assert plain["num_blocks"] - four["num_blocks"] == pytest.approx(4 * 2 * PARAMETERS / block_bytes, abs=1)
    assert plain["mean_tpot_ms"] < four["mean_tpot_ms"] < 1.3 * plain["mean_tpot_ms"]
    assert one["mean_ttft_ms"] > 5 * four["mean_ttft_ms"]
    assert four["error_band"] is None


def test_a_tenant_names_its_adapter():
    tenants = ["name=base adapter=none", "name=tuned adapter=a"]
    load = {"input_len": 40, "shared_prefix_len": 32, "num_prompts": 30, "max_concurrency": 1, **FIXED}
    assert simulate(lora_modules="a=8 b=8", tenant=tenants[1], **load).summary["cached_tokens"] == 29 * 32
    with pytest.raises(InputError, match="no adapter called a"):
        simulate(tenant=tenants, **load)
    with pytest.raises(InputError, match="A rank will do"):
        simulate(lora_modules="a=nowhere")


@pytest.mark.parametrize(("key", "value"), [("use_dora", True), ("lora_bias", True), ("bias", "all")])
def test_an_adapter_that_is_more_than_plain_lora_is_refused(tmp_path, key, value):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", key: value}))
    with pytest.raises(InputError, match=f"--lora-modules a: {key} .*not supported"):
        simulate(lora_modules=f"a={tmp_path}")
