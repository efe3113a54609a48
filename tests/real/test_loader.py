import json
import shutil
from fnmatch import fnmatch
from unittest import mock

import huggingface_hub
import pytest
import torch
from huggingface_hub import errors as hub_errors
from safetensors.torch import load_file, save_file
from transformers import LlamaForCausalLM

from testbed import LLM, SamplingParams
from testbed.config.settings import Settings
from testbed.cost.deployment import Deployment
from testbed.errors import InputError
from testbed.kernels.interface import Matrix
from testbed.models.catalog import catalog
from testbed.real.models.config import ARCHITECTURES
from testbed.real.models.loader import load_model, locate
from tests.real.tiny import make_tiny_llama


def load(folder, dtype="auto"):
    return load_model(Settings(model=str(folder), dtype=dtype, attention_backend="reference"), torch.device("cpu"))[0]


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def folder(tmp_path):
    return make_tiny_llama(tmp_path / "llama")


@pytest.fixture
def sharded(folder, tmp_path):
    LlamaForCausalLM.from_pretrained(folder).save_pretrained(tmp_path / "sharded", max_shard_size="40KB")
    return tmp_path / "sharded"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A stand-in for the hub, whose repositories are the folders in tmp_path. Gives where downloads land."""
    cache = tmp_path / "cache"
    cache.mkdir()

    def snapshot_download(repo_id, allow_patterns, **_):
        for path in (tmp_path / repo_id.removeprefix("org/")).iterdir():
            if any(fnmatch(path.name, pattern) for pattern in allow_patterns):
                shutil.copy(path, cache)
        return str(cache)

    def model_info(repo_id, **_):
        files = [{"rfilename": path.name} for path in (tmp_path / repo_id.removeprefix("org/")).iterdir()]
        return huggingface_hub.ModelInfo(id=repo_id, sha="0" * 40, siblings=files)

    monkeypatch.setattr(huggingface_hub, "model_info", model_info)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    monkeypatch.setattr(
        huggingface_hub,
        "hf_hub_download",
        lambda repo_id, name, **_: f"{snapshot_download(repo_id, [name])}/{name}",
    )
    return cache


def test_a_folder_or_its_config_is_found(folder):
    assert locate(str(folder)) == locate(str(folder / "config.json")) == folder


def test_shards_give_the_same_weights_as_one_file(folder, sharded):
    assert len(list(sharded.glob("*.safetensors"))) > 2
    torch.testing.assert_close(load(sharded).weights, load(folder).weights, atol=0, rtol=0)


@pytest.mark.parametrize("stated", ["bfloat16", None])
def test_auto_is_the_checkpoints_dtype(tmp_path, stated):
    edit_config(make_tiny_llama(tmp_path, dtype="bfloat16"), dtype=stated)
    assert load(tmp_path).dtype == torch.bfloat16
    assert load(tmp_path, "float16").weights.layers.down.weight.dtype == torch.float16


def test_random_weights_need_only_a_config(folder):
    (folder / "model.safetensors").unlink()
    params = SamplingParams(temperature=0, logprobs=0, ignore_eos=True)
    first, again, other = (
        LLM(folder / "config.json", load_format="dummy", seed=seed)
        .generate({"prompt_token_ids": [1, 2]}, params)[0]
        .outputs[0]
        for seed in (0, 0, 1)
    )
    assert first.token_ids == again.token_ids != other.token_ids
    assert -200 < first.cumulative_logprob < 0


def is_quick_to_load(config):
    """Quantised checkpoints have tests of their own, and the largest models only add time."""
    is_plain = config["model_type"] in ARCHITECTURES and "quantization_config" not in config
    return is_plain and config["num_hidden_layers"] <= 80 and config.get("num_experts", 0) <= 128


@pytest.mark.parametrize("name", [name for name, config in catalog().items() if is_quick_to_load(config)])
def test_each_catalog_model_of_our_families_has_the_sizes_that_the_simulator_gives_it(name):
    settings = Settings(model=name, load_format="dummy")
    model, simulated = load_model(settings, torch.device("meta"))[0], Deployment.of(settings)
    matrices = [
        part.weight for part in (*model.weights.layers, *model.weights.attention[0]) if isinstance(part, Matrix)
    ]
    expected = sum(matrix.parameters for matrix in simulated.matrices)
    if experts := simulated.model.experts:
        expected += simulated.model.num_moe_layers * experts.num_experts * simulated.expert_parameters
    assert sum(map(torch.numel, matrices)) == expected
    assert (model.kv_bytes_per_token, max(model.config.windows)) == (
        simulated.kv.bytes_per_token,
        simulated.model.window,
    )


def test_eos_tokens_come_from_both_configs(folder):
    (folder / "generation_config.json").write_text('{"eos_token_id": [7, 5]}')
    assert load(folder).config.eos_token_ids == (2, 5, 7)


def test_older_rope_keys_are_understood(folder):
    edit_config(folder, rope_parameters=None, rope_theta=256.0, rope_scaling={"type": "linear", "factor": 2.0})
    assert load(folder).config.attention[0].rope_frequencies == pytest.approx([2.0**-i for i in range(1, 9)])


def test_rope_scaling_extends_the_length_limit(folder):
    edit_config(folder, rope_parameters={"rope_type": "linear", "rope_theta": 256.0, "factor": 4.0})
    assert load(folder).config.max_position_embeddings == Deployment.of(Settings(model=folder)).model.max_len == 2048


@pytest.mark.parametrize(
    ("changes", "windows"), [({}, (8, 8)), ({"layer_types": ["full_attention", "sliding_attention"]}, (0, 8))]
)
def test_a_llama_with_a_window_is_windowed_as_in_the_simulator(folder, changes, windows):
    edit_config(folder, sliding_window=8, **changes)
    assert load(folder).config.windows == windows
    assert Deployment.of(Settings(model=folder)).window_layers == windows.count(8)


def test_a_modelopt_checkpoint_is_refused_before_its_weights_are_fetched(hub, folder):
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    for model, load_format in ((folder, "auto"), (folder, "dummy"), ("org/llama", "auto")):
        with pytest.raises(InputError, match="quantised with modelopt"):
            load_model(Settings(model=model, load_format=load_format), torch.device("cpu"))
    assert {path.name for path in hub.iterdir()} == {"config.json", "hf_quant_config.json"}


def test_biases_that_the_config_does_not_call_for_are_not_dropped(tmp_path):
    edit_config(make_tiny_llama(tmp_path, attention_bias=True), attention_bias=False)
    with pytest.raises(InputError, match=r"hold model\.layers\.0\.self_attn\.q_proj\.bias"):
        load(tmp_path)


def test_a_stored_head_is_used_though_the_config_claims_tying(folder):
    edit_config(folder, tie_word_embeddings=True)
    head = load_file(folder / "model.safetensors")["lm_head.weight"]
    torch.testing.assert_close(load(folder).logits(torch.eye(64)), head.T)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"architectures": ["GPTJForCausalLM"], "model_type": "gptj"}, "GPTJForCausalLM"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"architectures": None, "model_type": "mamba"}, "mamba"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ({"text_config": {"quantization_config": {"quant_method": "quark"}}}, "quark"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"is_causal": False}, "is_causal"),
        ({"llama_4_scaling": {"beta": 0.1}}, "llama_4_scaling"),
        ({"layer_types": ["linear_attention"] * 2}, "linear_attention"),
        ({"unused": json.loads("[" * 200 + "]" * 200)}, "100 levels"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2.0}}, "yarn"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "factor"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"kv_lora_rank": 8, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 8}, "LatentAttention"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
    ],
)
def test_an_unsupported_config_is_refused_by_name(folder, changes, named):
    edit_config(folder, **changes)
    with pytest.raises(InputError, match=f"^--model .*llama: .*{named}"):
        locate(str(folder))


@pytest.mark.parametrize(
    ("name", "kept_bytes", "message"),
    [
        ("config.json", None, "cannot read config.json"),
        ("config.json", 40, "config.json is not valid JSON"),
        ("model.safetensors", None, "needs weights in safetensors"),
        ("model.safetensors", 100_000, "model.safetensors is missing or corrupt"),
    ],
)
def test_a_missing_or_cut_file_is_named(folder, name, kept_bytes, message):
    path = folder / name
    if kept_bytes is None:
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:kept_bytes])
    with pytest.raises(InputError, match=f"^--model .*{message}"):
        locate(str(folder))


def test_a_missing_shard_is_named(sharded):
    shard = max(sharded.glob("*.safetensors"))
    shard.unlink()
    with pytest.raises(InputError, match=f"^--model .*{shard.name}"):
        locate(str(sharded))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 3}, "lack model.layers.2"),
        ({"intermediate_size": 1}, "gate_proj.weight has shape"),
    ],
)
def test_weights_that_disagree_with_the_config_are_refused(folder, changes, message):
    edit_config(folder, **changes)
    with pytest.raises(InputError, match=f"^--model .*{message}"):
        load(folder)


def test_integer_weights_are_refused(folder):
    weights = load_file(folder / "model.safetensors")
    save_file({name: weight.to(torch.int8) for name, weight in weights.items()}, folder / "int8")
    (folder / "int8").replace(folder / "model.safetensors")
    with pytest.raises(InputError, match="stored as I8"):
        load(folder)


@pytest.mark.parametrize("repo", ["llama", "sharded"])
@pytest.mark.parametrize("tree", ["served", "refused", "refused in silence"])
def test_a_download_takes_all_the_needed_files_and_no_others(hub, sharded, tmp_path, monkeypatch, repo, tree):
    if tree != "served":
        answer = hub_errors.LocalEntryNotFoundError("404") if tree == "refused" else str(hub)
        monkeypatch.setattr(huggingface_hub, "snapshot_download", mock.Mock(side_effect=[answer]))
    needed = {path.name for path in (tmp_path / repo).iterdir()}
    for extra in ("pytorch_model.bin", "consolidated.safetensors", "model.onnx"):
        (tmp_path / repo / extra).touch()
    assert locate(f"org/{repo}") == hub
    assert {path.name for path in hub.iterdir()} == needed


def test_a_cached_model_needs_no_hub(hub, folder, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "model_info", mock.Mock(side_effect=hub_errors.OfflineModeIsEnabled()))
    assert locate("org/llama") == hub


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub, folder):
    edit_config(folder, architectures=["MambaForCausalLM"])
    with pytest.raises(InputError, match=r"^--model org/llama: .*MambaForCausalLM"):
        locate("org/llama")
    assert [path.name for path in hub.iterdir()] == ["config.json"]


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (hub_errors.GatedRepoError("403", response=mock.Mock(headers={})), "gated"),
        (hub_errors.RepositoryNotFoundError("404", response=mock.Mock(headers={})), "no such model"),
        (hub_errors.RemoteEntryNotFoundError("404", response=mock.Mock(headers={})), "no config.json"),
        (hub_errors.HFValidationError("not an id"), "no such folder"),
        (hub_errors.LocalEntryNotFoundError("offline"), "HF_HUB_OFFLINE"),
        (OSError("No space left on device"), "No space left"),
    ],
)
def test_a_failed_download_is_explained(monkeypatch, error, message):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", mock.Mock(side_effect=error))
    with pytest.raises(InputError, match=f"^--model org/name: .*{message}"):
        locate("org/name")
