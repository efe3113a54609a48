import json
import shutil

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from testbed import LLM, BeamSearchParams, InputError, benchmark
from tests.real.oracle import greedy_tokens
from tests.real.test_llm import GREEDY, PROMPTS, TIGHT, generate
from tests.serving.servers import running

KINDS = {
    "all-linear": {"r": 8, "lora_alpha": 4, "target_modules": "all-linear"},
    "narrow": {"r": 2, "lora_alpha": 3, "target_modules": ["q_proj", "v_proj"], "use_rslora": True},
    "patterns": {
        "r": 4,
        "target_modules": ["k_proj", "up_proj", "down_proj"],
        "layers_to_transform": [1],
        "rank_pattern": {"up_proj": 6},
        "alpha_pattern": {"layers.1.mlp.down_proj": 1},
    },
}
NAMES = [*KINDS, None]


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    torch.manual_seed(0)
    folders = {name: str(tmp_path_factory.mktemp("adapter")) for name in KINDS}
    for name, kind in KINDS.items():
        config = peft.LoraConfig(init_lora_weights=False, **kind)
        peft.get_peft_model(AutoModelForCausalLM.from_pretrained(tiny), config).save_pretrained(folders[name])
    return folders


@pytest.fixture(scope="module")
def expected(tiny, adapters):
    """For each prompt, under each adapter and none."""
    answers = [greedy_tokens(tiny, PROMPTS, 20, adapter=adapters.get(name)) for name in NAMES]
    assert len({str(answer) for answer in answers}) == len(NAMES)
    return [answer for each in zip(*answers, strict=True) for answer in each]


@pytest.mark.parametrize(
    "settings",
    [
        {"max_loras": 3},
        {"max_loras": 1, **TIGHT},
        {"max_loras": 2, "preemption_mode": "swap", "attention_backend": "reference", **TIGHT},
        {"max_loras": 2, "speculative_config": "method=ngram num_speculative_tokens=2 prompt_lookup_max=1", **TIGHT},
    ],
    ids=["mixed", "one slot", "swapped", "with drafts"],
)
@pytest.mark.filterwarnings("ignore:Speculation turned")
def test_a_mixed_batch_equals_pefts_output_adapter_by_adapter(tiny, adapters, expected, settings):
    llm, prompts = LLM(tiny, lora_modules=adapters, **settings), [prompt for prompt in PROMPTS for _ in NAMES]
    for ahead in (False, True):
        llm._engine.runner.runs_ahead = ahead
        answers = generate(llm, GREEDY, prompts, lora_request=NAMES * len(PROMPTS))
        assert [answer.token_ids for answer in answers] == expected


def test_a_search_with_one_beam_equals_pefts_output_adapter_by_adapter(tiny, adapters, expected):
    llm = LLM(tiny, lora_modules=adapters, max_loras=3, **TIGHT)
    prompts = [{"prompt_token_ids": PROMPTS[0]}] * len(NAMES)
    outputs = llm.beam_search(prompts, BeamSearchParams(1, 20, ignore_eos=True), NAMES)
    assert [output.sequences[0].tokens[-20:] for output in outputs] == expected[: len(NAMES)]
    assert [output.sequences[0].lora_request for output in outputs] == NAMES


def test_the_server_applies_adapters_to_a_quantised_model_as_the_library_does(tiny, adapters):
    llm = LLM(tiny, lora_modules=adapters, dtype="bfloat16", quantization="int8", kv_cache_dtype="fp8")
    offline = [generate(llm, GREEDY, PROMPTS[:1], lora_request=[name])[0].token_ids for name in ("all-linear", None)]
    flags = "--lora-modules", f"own={adapters['all-linear']}", "--quantization", "int8", "--kv-cache-dtype", "fp8"
    with running(tiny, "--dtype", "bfloat16", *flags) as server:
        assert [server.greedy(PROMPTS[0], 20, model=name) for name in ("own", str(tiny))] == offline
    assert offline[0] != offline[1]


def test_a_workload_shares_a_prefix_only_under_one_adapter(tiny, adapters):
    load = {"input_len": 40, "shared_prefix_len": 32, "output_len": 2, "num_prompts": 30, "max_concurrency": 1}
    run = benchmark(model=tiny, lora_modules=adapters | {"made-up": 4}, max_loras=2, **load)
    assert run.summary["cached_tokens"] == (30 - 4) * 32


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "use_dora is not supported"),
        ({"peft_type": "IA3"}, "only LORA"),
        ({"init_lora_weights": "pissa"}, "changes the base model"),
        ({"lora_alpha": "much"}, "no valid lora_alpha"),
        ({"r": 16}, "has rank 8, but adapter_config.json gives 16"),
        ({}, "rank is 8, above --max-lora-rank"),
        (None, "corrupt"),
    ],
)
def test_an_adapter_that_cannot_be_applied_is_refused(tiny, adapters, tmp_path, changes, message):
    folder = shutil.copytree(adapters["all-linear"], tmp_path / "own")
    if changes is None:
        (folder / "adapter_model.safetensors").write_bytes(b"cut")
    config = json.loads((path := folder / "adapter_config.json").read_text())
    path.write_text(json.dumps(config | (changes or {})))
    with pytest.raises(InputError, match=f"--lora-modules own: .*{message}"):
        LLM(tiny, lora_modules=f"own={folder}", max_lora_rank=4)
