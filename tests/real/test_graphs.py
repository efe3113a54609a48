"""CUDA graphs without a GPU: on their fixed buffers, through a stand-in that records and replays, and their trial."""

import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from datetime import timedelta
from functools import cache
from unittest import mock

import pytest
import torch

from testbed import LLM
from testbed.config.settings import Settings
from testbed.errors import InputError
from testbed.kernels import choosing
from testbed.kernels.attention.reference import ReferenceAttention
from testbed.kernels.interface import AttentionBatch
from testbed.real.models.decoder import Model
from testbed.real.models.loader import find_model
from testbed.real.models.shard import Shard
from testbed.real.parallel import mesh
from testbed.real.worker.device import Device
from testbed.real.worker.graphs import runner, trial
from testbed.real.worker.graphs.pieces import PiecewiseGraphs
from testbed.real.worker.graphs.sizes import GraphSizes
from testbed.real.worker.graphs.whole import WholeGraphs
from testbed.real.worker.loaded_model import LoadedModel
from tests.real.oracle import greedy_tokens
from tests.real.recorded_graphs import launch_as_kernels, record
from tests.real.test_attention_kinds import make_checkpoint, plain_tokens, registered  # noqa: F401
from tests.real.test_llm import PROMPTS, TIGHT
from tests.real.test_lora import adapters  # noqa: F401
from tests.real.tiny import DEEPSEEK, EXPERTS, FAMILIES, generated, make_tiny_llama

pytestmark = pytest.mark.filterwarnings("ignore:The KV pool holds")
COUNT = 8
SETTINGS = TIGHT | {"num_blocks": 16, "max_model_len": 60, "max_num_seqs": 6, "attention_backend": "reference"}
transformers_tokens = cache(lambda folder: greedy_tokens(folder, PROMPTS, COUNT))


@pytest.fixture(autouse=True)
def as_a_gpu(monkeypatch):
    """Attention can be captured, and graphs take half the time of eager steps."""
    launch_as_kernels(monkeypatch)
    monkeypatch.setattr(ReferenceAttention, "supports_graphs", True)
    monkeypatch.setattr(trial, "time_in_turns", lambda timers: {"eager": [2.0], "graphs": [1.0]})


@pytest.fixture
def replayed(monkeypatch):
    """Counts the steps that each kind of graph runs, by the model's number of layers."""
    counts = Counter()

    def counting(method):
        def call(graphs, *arguments):
            counts[graphs.steps, len(graphs.model.layers)] += 1
            return method(graphs, *arguments)

        return call

    monkeypatch.setattr(WholeGraphs, "replay", counting(WholeGraphs.replay))
    monkeypatch.setattr(PiecewiseGraphs, "run_layers", counting(PiecewiseGraphs.run_layers))
    return counts


def with_graphs(folder, capture=record, **settings):
    """Waking up captures the graphs. Whatever no step has written is NaN."""
    llm = LLM(folder, device="cpu", **SETTINGS | settings)
    engine = llm._engine
    engine._setup.loaded_model.has_graphs = True
    engine.sleep()
    choosing.forget_choices()
    with mock.patch.object(runner, "capture_on", lambda device: capture):
        engine.wake_up()
    with torch.inference_mode():
        pieces = engine.runner.executor._graphs.pieces
        for tensor in (*engine.runner.executor.kv, pieces._x, pieces._residual, *pieces._projected, *pieces._attended):
            tensor.fill_(torch.nan)
    return llm


def choices():
    return {choice.subject: choice for choice in choosing.choices_made()}


@pytest.mark.parametrize(
    ("capture", "settings"),
    [(None, {"attention_backend": "cpu"}), (record, {"preemption_mode": "swap"})],
    ids=["fixed buffers", "recorded"],
)
def test_chunks_preemptions_and_prefix_hits_give_transformers_tokens(tiny, replayed, monkeypatch, capture, settings):
    monkeypatch.setattr(Model, "supports_graphs", True)
    llm = with_graphs(tiny, capture, max_num_seqs=12, **settings)
    replayed.clear()
    # Every step has a graph.
    monkeypatch.setattr(Model, "_run_unfused", None)
    assert generated(llm, PROMPTS, COUNT) == transformers_tokens(tiny)
    assert set(replayed) == {("decode steps", 2), ("steps with prompts", 2)}
    assert llm._engine.scheduler.load[3] > 0


def test_padding_reaches_no_token_through_the_experts(tmp_path, replayed):
    folder = make_tiny_llama(tmp_path, **EXPERTS["qwen3"])
    llm = with_graphs(folder, max_num_seqs=12)
    replayed.clear()
    assert generated(llm, PROMPTS[:3], 4) == greedy_tokens(folder, PROMPTS[:3], 4)
    assert replayed["steps with prompts", 2]


@pytest.mark.parametrize("name", ["phi3-longrope", "gpt2", "bloom"])
def test_other_families_give_transformers_tokens_from_graphs(tmp_path, replayed, name):
    folder = make_tiny_llama(tmp_path, **FAMILIES[name])
    llm = with_graphs(folder, max_num_seqs=2)
    replayed.clear()
    # It is short enough for the largest graph.
    prompts = [PROMPTS[-1][:4]]
    assert generated(llm, prompts, 3) == greedy_tokens(folder, prompts, 3)
    assert replayed["steps with prompts", 2]
    assert bool(replayed["decode steps", 2]) == (name != "bloom")


def test_deepseek_gives_transformers_tokens_from_pieces(tmp_path, replayed):
    folder = make_tiny_llama(tmp_path, **DEEPSEEK["v3"])
    llm = with_graphs(folder, max_num_seqs=2)
    replayed.clear()
    assert generated(llm, PROMPTS[:2], 3) == greedy_tokens(folder, PROMPTS[:2], 3)
    assert set(replayed) == {("steps with prompts", 3)}


def test_pieces_run_beside_attention_that_no_graph_can_capture(registered, tmp_path, replayed):  # noqa: F811
    plain = make_checkpoint(tmp_path, [1])
    llm = with_graphs(tmp_path, max_num_seqs=2)
    replayed.clear()
    assert generated(llm, PROMPTS[:2], 3) == [plain_tokens(plain, prompt, 3) for prompt in PROMPTS[:2]]
    assert set(replayed) == {("steps with prompts", 3)}


def test_a_padded_prompt_writes_only_its_own_slots(tiny, replayed):
    llm = with_graphs(tiny, None)
    generated(llm, [PROMPTS[5][:5]], 1)
    is_written = ~llm._engine.runner.executor.kv.isnan()
    assert (replayed["steps with prompts", 2], int(is_written.any(dim=(0, 1, 3, 5)).sum())) == (1, 5)


def test_steps_with_drafts_and_the_draft_models_own_steps_have_graphs(tiny, tmp_path, replayed):
    draft = make_tiny_llama(tmp_path, seed=2, num_hidden_layers=1)
    speculation = {"speculative_config": {"model": str(draft), "num_speculative_tokens": 2}, "async_scheduling": False}
    eager = LLM(tiny, device="cpu", **SETTINGS | speculation)
    llm = with_graphs(tiny, **speculation)
    replayed.clear()
    with mock.patch.object(Model, "logits", autospec=True, side_effect=Model.logits) as logits:
        assert generated(llm, PROMPTS[:3], COUNT) == transformers_tokens(tiny)[:3]
        with_graphs_states = [call.args[1] for call in logits.call_args_list if len(call.args[0].layers) == 1]
        logits.reset_mock()
        generated(eager, PROMPTS[:3], COUNT)
        eager_states = [call.args[1] for call in logits.call_args_list if len(call.args[0].layers) == 1]
    # Wrong drafts would only be rejected, so the draft model's states are compared.
    torch.testing.assert_close(with_graphs_states, eager_states, atol=1e-4, rtol=1e-4)
    assert set(replayed) >= {
        ("steps with drafts", 2),
        ("steps with prompts", 2),
        ("decode steps", 1),
        ("steps with prompts", 1),
    }


def test_a_step_with_an_adapter_does_without_graphs(tiny, adapters, replayed):  # noqa: F811
    llm = with_graphs(tiny, None, lora_modules={"narrow": adapters["narrow"]})
    adapted = generated(llm, PROMPTS[:2], 4, lora_request="narrow")
    assert (adapted, replayed) == (greedy_tokens(tiny, PROMPTS[:2], 4, adapter=adapters["narrow"]), {})
    assert generated(llm, PROMPTS[:2], COUNT) == transformers_tokens(tiny)[:2]
    assert replayed


@pytest.mark.parametrize(
    ("fault", "notice"),
    [("fresh tensor", "differs from an eager step"), ("host read", "not permitted when stream is capturing")],
)
def test_a_kind_that_is_wrong_or_cannot_be_captured_is_dropped_with_a_notice(tiny, monkeypatch, fault, notice):
    build = ReferenceAttention.build_metadata

    def build_metadata(backend, batch):
        if fault == "host read":
            int(batch.seq_lens[0])
            return build(backend, batch)
        return build(backend, replace(batch, seq_lens=torch.from_numpy(batch.seq_lens.numpy().copy())))

    monkeypatch.setattr(ReferenceAttention, "build_metadata", build_metadata)
    llm = with_graphs(tiny)
    assert choices()["decode steps"].picked == "eager"
    assert notice in choices()["decode steps"].notices()[0]
    assert choices()["steps with prompts"].picked == "CUDA graphs up to 8 tokens"
    assert generated(llm, PROMPTS[:3], COUNT) == transformers_tokens(tiny)[:3]


def test_sizes_that_are_slower_than_eager_steps_are_dropped_unless_they_are_of_decodes(tiny, monkeypatch):
    def time_in_turns(timers):
        token_ids = timers["graphs"][0].args[0].args[0]
        for (timer,) in timers.values():
            timer()
        return {"eager": [4.0], "graphs": [float(len(token_ids))]}

    monkeypatch.setattr(trial, "time_in_turns", time_in_turns)
    llm = with_graphs(tiny)
    assert llm._engine.runner.executor._graphs.pieces.sizes == [1, 2, 4]
    assert choices()["steps with prompts"].reason.endswith("slower up to 8")
    assert llm._engine.runner.executor._graphs.decodes.sizes == [1, 2, 4, 8]
    assert generated(llm, PROMPTS[:5], COUNT) == transformers_tokens(tiny)[:5]


@pytest.mark.parametrize("layout", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_ranks_agree_on_their_graphs_and_compute_the_whole_model(tiny, monkeypatch, layout):
    """Each rank is a thread. The second cannot capture a whole graph."""
    whole = LLM(tiny, device="cpu", **SETTINGS)._engine
    settings = Settings(model=str(tiny), device="cpu", **SETTINGS | {layout: 2})
    config, folder = find_model(settings)
    ranks = [LoadedModel(settings, Device.named("cpu"), Shard.of(config, settings, rank), folder) for rank in (0, 1)]
    store = torch.distributed.HashStore()

    def capture(works):
        graphs = works[0].func.__self__
        if isinstance(graphs, WholeGraphs) and graphs.model is ranks[1].model:
            raise RuntimeError("no capture")
        return list(works)

    @torch.inference_mode()
    def final_states(model, kv):
        tokens = torch.arange(5, dtype=torch.int32)
        batch = AttentionBatch(tokens[:2] * 5, tokens[1:2] * 5, tokens[None], tokens[:1], tokens, 5, 5)
        return model.forward(tokens + 7, tokens, kv, batch)

    def run(rank):
        rank.mesh.join(store, mesh.LOOPBACK)
        rank.has_graphs = True
        worker = rank.new_worker(whole.config)
        return worker._graphs.decodes.sizes, worker._graphs.pieces.sizes, final_states(worker._graphs, worker.kv)

    monkeypatch.setattr(runner, "capture_on", lambda device: capture)
    # If one rank raises, the other must not wait for long.
    monkeypatch.setattr(mesh, "TIMEOUT", timedelta(seconds=60))
    with ThreadPoolExecutor(2) as threads:
        engine_rank, other_rank = threads.map(run, ranks)
    assert engine_rank[:2] == other_rank[:2] == ([], [1, 2, 4, 8])
    expected = final_states(whole.model, whole.runner.executor.kv)
    torch.testing.assert_close(engine_rank[2], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("phase", ["first run", "capture", "replay"])
def test_a_rank_that_fails_within_a_step_casts_no_vote_into_its_peers_collective(tiny, monkeypatch, phase):
    config = LLM(tiny, device="cpu", **SETTINGS)._engine.config
    settings = Settings(model=str(tiny), device="cpu", tensor_parallel_size=2, **SETTINGS)
    model_config, folder = find_model(settings)
    rank = LoadedModel(settings, Device.named("cpu"), Shard.of(model_config, settings, 1), folder)
    rank.has_graphs = True
    votes = []

    def fail(*_):
        votes.clear()
        if phase == "capture":
            raise torch.OutOfMemoryError
        raise RuntimeError("a kernel failed")

    if phase == "first run":
        monkeypatch.setattr(WholeGraphs, "_forward", fail)
    captures = {"first run": record, "capture": fail, "replay": lambda works: [fail]}
    monkeypatch.setattr(runner, "capture_on", lambda device: captures[phase])
    monkeypatch.setattr(Model, "on_any_rank", lambda model, is_true: votes.append(is_true) or is_true)
    with pytest.raises((RuntimeError, InputError), match=r"a kernel failed|is out of memory: lower"):
        rank.new_worker(config)
    assert not votes


def test_the_sizes_are_vllms():
    sizes = GraphSizes.under_limits(8192, 20, 2)
    assert sizes.pieces == [1, 2, 4, *range(8, 121, 8)]
    assert sizes.decodes == [1, 2, 4, 8, 16, 24]
    # vLLM rounds them up to whole requests of three tokens.
    assert sizes.drafts == [3, 6, 9, 18, 24, 33, 42, 48, 57, 66]


def test_an_earlier_engines_memory_goes_back_to_the_gpu_before_a_model_is_loaded(tiny, monkeypatch):
    engine = LLM(tiny, device="cpu", **SETTINGS)._engine
    engine.cycle = engine
    pool = weakref.ref(engine.runner.executor.kv)
    del engine
    pool_was_free = []
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: pool_was_free.append(pool() is None))
    monkeypatch.setattr(Device, "is_gpu", True)
    settings = Settings(model=str(tiny), device="cpu", **SETTINGS)
    config, folder = find_model(settings)
    LoadedModel(settings, Device.named("cpu"), Shard.of(config, settings), folder)
    assert pool_was_free == [True]


def test_the_graphs_memory_comes_out_of_the_kv_pool(tiny):
    loaded = LLM(tiny, device="cpu", **SETTINGS)._engine._setup.loaded_model
    loaded._device = mock.Mock(is_gpu=True, reporting_oom=nullcontext, peak_bytes=lambda work: 1 << 20)
    loaded._device.pool_bytes = lambda utilization, taken_bytes: (1 << 30) - taken_bytes
    eager_blocks = loaded.blocks_that_fit(512, 256)
    loaded.has_graphs = True
    assert loaded.blocks_that_fit(512, 256) < loaded.blocks_that_fit(512, 8) < eager_blocks
