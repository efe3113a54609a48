import pytest

from testbed import InputError, simulate


def resolved(**settings):
    run = simulate(**settings, num_prompts=1, input_len=8, output_len=1, out=None)
    return run.info["engine"], " ".join(run.summary["warnings"])


@pytest.mark.parametrize(
    ("gpu", "limits"), [("b200", (16_384, 1024)), ("H100", (8192, 1024)), ("a100", (2048, 256)), ("l40s", (2048, 256))]
)
def test_defaults_are_vllms_for_the_gpu(gpu, limits):
    engine, _ = resolved(gpu=gpu)
    assert (engine["max_num_batched_tokens"], engine["max_num_seqs"]) == limits


def test_the_pool_decides_the_length_only_with_a_warning():
    engine, warnings = resolved()
    assert (engine["max_model_len"], "--max-model-len" in warnings) == (131_072, False)
    engine, warnings = resolved(gpu="RTX 4090")
    assert (engine["max_model_len"], "--max-model-len" in warnings) == (
        engine["num_blocks"] * engine["block_size"],
        True,
    )


def test_without_chunking_the_defaulted_one_of_budget_and_length_yields():
    engine, warnings = resolved(scheduler="prefill-first", max_model_len=20_000)
    assert (engine["enable_chunked_prefill"], engine["max_num_batched_tokens"]) == (False, 20_000)
    assert "budget is now 20000" in warnings
    engine, warnings = resolved(enable_chunked_prefill=False, max_num_batched_tokens=512)
    assert (engine["max_model_len"], engine["max_num_seqs"]) == (512, 512)
    assert "--max-model-len is 512" in warnings


def test_a_budget_raised_for_whole_prompts_leaves_a_pool_that_holds_one():
    engine, _ = resolved(gpu="rtx_4090", scheduler="static")
    assert (
        2048
        < engine["max_model_len"]
        == engine["max_num_batched_tokens"]
        <= engine["num_blocks"] * engine["block_size"]
    )


def test_a_threshold_turns_on_chunking_that_only_a_default_had_off():
    engine, warnings = resolved(scheduler="prefill-first", long_prefill_token_threshold=256)
    assert engine["enable_chunked_prefill"]
    assert "turned chunked prefill on" in warnings


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_model_len": 300, "num_blocks": 4}, "above the 256 tokens"),
        ({"max_model_len": 200_000}, "model's limit of 131072"),
        ({"enable_chunked_prefill": False, "max_num_batched_tokens": 64, "max_model_len": 128}, "at least"),
        ({"enable_chunked_prefill": False, "long_prefill_token_threshold": 64}, "forbids"),
        ({"max_num_seqs": True}, "--max-num-seqs True: it takes a number"),
        ({"max_num_seq": 4}, "Did you mean max_num_seqs"),
    ],
)
def test_explicit_conflicts_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        resolved(**settings)
