"""What only a GPU runs by default, run here: steps queued ahead, padded batches, profiling and the start-up check."""

import weakref
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from testbed import SamplingParams
from testbed.config.settings import Settings
from testbed.errors import InputError
from testbed.kernels import choosing, cpu, reference
from testbed.kernels.check import wrong_attention_kernels
from testbed.policy.kv_cache.keys import TokenKeys
from testbed.policy.request import Request
from testbed.real.engine import Engine
from testbed.real.models.checking import check_kernels
from testbed.real.models.decoder import Model
from testbed.real.models.weights import arrange, random_source
from testbed.real.output_processor import FIXED_LENGTH, RequestState
from testbed.real.runner import model_runner
from testbed.real.worker import compiling
from testbed.real.worker.graphs.sizes import GraphSizes
from testbed.real.worker.memory import profile_memory
from testbed.real.worker.weight_offloader import WeightOffloader
from testbed.real.worker.worker import Worker
from tests.kernels.cases import process_with
from tests.real.oracle import greedy_tokens
from tests.real.test_llm import PROMPTS, TIGHT
from tests.real.tiny import make_tiny_llama

META = torch.device("meta")


def as_on_a_gpu(folder, model=None, **settings):
    engine = Engine(Settings(model=str(folder), device="cpu", **TIGHT | settings))
    engine.model = model(engine.model.config) if model else engine.model
    config = engine.config
    sizes = GraphSizes.under_limits(config.max_num_batched_tokens, config.max_num_seqs, config.draft_tokens)
    engine.runner = model_runner.ModelRunner(engine.model, config, Worker(engine.model, config, sizes))
    engine.runner.runs_ahead = True
    return engine


def add_all(engine, count=12, params=(FIXED_LENGTH,) * 6, prompts=PROMPTS):
    sequences = [list(prompt) for prompt in prompts]
    for index, (tokens, sampling) in enumerate(zip(sequences, params, strict=False)):
        engine.add(RequestState(Request(index, len(tokens), count, TokenKeys(tokens)), tokens, sampling), 0)
    return sequences


def answers(engine, count=12, prompts=PROMPTS):
    sequences = add_all(engine, count, prompts=prompts)
    while engine.scheduler.has_work:
        engine.step(0, lambda: 0)
    return [tokens[-count:] for tokens in sequences]


@pytest.mark.parametrize("settings", [{}, {"preemption_mode": "swap"}, {"max_num_seqs": 3}], ids=str)
def test_padded_steps_queued_ahead_give_transformers_tokens(tiny, settings):
    assert answers(as_on_a_gpu(tiny, **settings)) == greedy_tokens(tiny, PROMPTS, 12)


def test_the_next_step_is_launched_before_the_tokens_of_this_one_reach_the_host(tiny, monkeypatch):
    engine, events, download = as_on_a_gpu(tiny), [], model_runner.download

    def noting(tensors, device):
        events.append("launched")
        return lambda: events.append("fetched") or download(tensors, device)()

    monkeypatch.setattr(model_runner, "download", noting)
    assert answers(engine, 4, PROMPTS[:1]) == greedy_tokens(tiny, PROMPTS[:1], 4)
    assert events == ["launched", *["launched", "fetched"] * 3, "fetched"]


@torch.inference_mode()
def slots_written_by_padded_steps(folder, backend):
    """For each step of five decodes in a batch of eight."""
    engine = as_on_a_gpu(folder, attention_backend=backend, num_blocks=99, max_num_batched_tokens=999, max_num_seqs=5)
    engine.runner.executor.kv.fill_(7)
    add_all(engine, 5, prompts=PROMPTS[:5])
    engine.step(0, lambda: 0)
    counts = []
    for _ in range(2):
        before = engine.runner.executor.kv.clone()
        engine.step(0, lambda: 0)
        changed = (engine.runner.executor.kv != before).any(dim=(0, 1, 3, 5))
        counts.append((int(changed.sum()), bool((before.movedim(4, 3)[:, :, changed] == 7).all())))
    return counts


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_padding_writes_no_slot(tiny, backend):
    assert slots_written_by_padded_steps(tiny, backend) == [(5, True)] * 2


def answers_on_triton(folder):
    engine = as_on_a_gpu(folder, attention_backend="triton", max_num_seqs=4)
    return engine.model.ops.__name__, answers(engine, 8)


def test_the_whole_engine_runs_on_the_triton_kernels(tmp_path):
    pytest.importorskip("triton", reason="Triton is for Linux only")
    folder = make_tiny_llama(tmp_path, family="qwen3", head_dim=16, num_hidden_layers=1)
    with process_with(TRITON_INTERPRET="1") as process:
        assert process.submit(answers_on_triton, folder).result() == (
            "testbed.kernels.triton",
            greedy_tokens(folder, PROMPTS, 8),
        )
        assert process.submit(slots_written_by_padded_steps, folder, "triton").result() == [(5, True)] * 2


class Watch(TorchDispatchMode):
    """On meta tensors, anything that reads a value raises. This also notes copies that wait, and mixed devices."""

    def __init__(self):
        super().__init__()
        self.violations, self.held_bytes, self.peak_bytes = [], 0, 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        options = options or {}
        with self:
            if (result := function.decompose(*arguments, **options)) is not NotImplemented:
                return result
        tensors = [leaf for leaf in tree_leaves((arguments, options)) if isinstance(leaf, torch.Tensor)]
        devices = {tensor.device.type for tensor in tensors} | {
            place.type for place in [options.get("device")] if place
        }
        if len(devices) > 1 and tensors:
            is_copy = function in (torch.ops.aten.copy_.default, torch.ops.aten._to_copy.default)
            if not (is_copy and (options.get("non_blocking") or arguments[2:] == (True,))):
                self.violations.append(str(function))
            if options.get("device") == torch.device("cpu"):
                return torch.ones(arguments[0].shape, dtype=arguments[0].dtype)
        result = function(*arguments, **options)
        if isinstance(result, torch.Tensor) and not any(returned.alias_info for returned in function._schema.returns):
            self._hold(result.nbytes)
            weakref.finalize(result, self._hold, -result.nbytes)
        return result

    def _hold(self, size):
        self.held_bytes += size
        self.peak_bytes = max(self.peak_bytes, self.held_bytes)


@pytest.fixture
def on_meta():
    """Makes a model on the Triton back end, whose launches only check where their tensors are."""
    triton = pytest.importorskip("triton", reason="Triton is for Linux only")
    from testbed.kernels import triton as ops

    def launch(*arguments, **options):
        assert {argument.device for argument in arguments if isinstance(argument, torch.Tensor)} == {META}

    def model(config):
        return Model(config, arrange(config, random_source(META, torch.bfloat16, 0), ops, torch.bfloat16, META), ops)

    with mock.patch.object(triton.JITFunction, "__getitem__", lambda kernel, grid: launch):
        yield model


def test_a_step_waits_for_the_device_once_and_mixes_no_devices(tiny, on_meta, monkeypatch):
    engine, waits, download = as_on_a_gpu(tiny, on_meta, preemption_mode="swap"), Counter(), model_runner.download
    monkeypatch.setattr(
        model_runner, "download", lambda *given: (wait := download(*given), lambda: waits.update("w") or wait())[1]
    )
    varied = [
        {"temperature": 0},
        {"top_k": 5, "seed": 1},
        {"top_p": 0.5, "min_p": 0.1},
        {"repetition_penalty": 2, "presence_penalty": 1},
        {"logit_bias": {4: 1}, "min_tokens": 3},
        {"logprobs": 3},
    ]
    add_all(engine, 20, [SamplingParams(**options) for options in varied])
    with Watch() as watch:
        while engine.scheduler.has_work:
            engine.step(0, lambda: 0)
        assert (watch.violations, waits["w"]) == ([], engine.scheduler.step)
        assert engine.tally["swapped_tokens"]
        torch.zeros(3, device=META)[[0, 1]] = torch.ones(2)
    assert watch.violations


def test_the_profiling_pass_covers_the_largest_real_step(tiny, on_meta):
    def peak_of(work):
        with Watch() as watch:
            work()
        return watch.peak_bytes

    engine = as_on_a_gpu(tiny, on_meta, num_blocks=999, max_model_len=500, max_num_batched_tokens=400, max_num_seqs=6)
    profiled_bytes = profile_memory(engine.model, 400, 6, 4, peak_of).bytes_for(400)
    add_all(engine, 2, [SamplingParams(top_p=0.5, logprobs=5)] * 6, [[index] * 66 for index in range(6)])
    assert profiled_bytes / 3 < peak_of(lambda: engine.step(0, lambda: 0)) <= profiled_bytes


@pytest.mark.parametrize(
    ("window", "used"),
    [
        pytest.param(40, lambda batch: 0, id="no window"),
        pytest.param(4096, lambda batch: 4096 * (batch.max_query_len == 1), id="no long window in prefills"),
        pytest.param(4096, lambda batch: 4096 * (batch.max_query_len > 1), id="no long window in decodes"),
        pytest.param(0, lambda batch: 640 * (batch.max_query_len > 1), id="only ten tiles of keys in prefills"),
    ],
)
def test_the_start_up_check_names_attention_that_is_wrong(window, used):
    sizes = torch.zeros(1, dtype=torch.bfloat16), (4, 2, 16), 16, window, True
    wrong = {"paged_attention": lambda *given: cpu.paged_attention(*given[:4], used(given[3]))}
    assert wrong_attention_kernels(cpu, *sizes) == []
    assert wrong_attention_kernels(SimpleNamespace(**vars(cpu) | wrong), *sizes) == ["paged_attention"]


def test_the_start_up_check_takes_silu_at_the_models_own_width(tiny):
    model = as_on_a_gpu(tiny, attention_backend="reference").model
    check_kernels(model, 16, "card")
    width = 2 * model.config.intermediate_size
    wrong = {"silu_and_multiply": lambda x: reference.silu_and_multiply(x) * (x.shape[1] != width)}
    model.ops = SimpleNamespace(**vars(reference) | wrong)
    with pytest.raises(InputError, match="silu_and_multiply differ"):
        check_kernels(model, 16, "card")


@pytest.mark.parametrize("compiled_s", [1, 3])
def test_compiled_code_is_kept_only_if_it_is_faster_and_gives_the_same_tokens(tiny, monkeypatch, compiled_s):
    engine = as_on_a_gpu(
        tiny,
        attention_backend="reference",
        max_num_batched_tokens=512,
        num_blocks=99,
        max_model_len=390,
        max_num_seqs=4,
    )
    prompts = [(PROMPTS[0] * 300)[:300]]
    monkeypatch.setattr(choosing, "time_in_turns", lambda timers: {"kernels": [2], "torch.compile": [compiled_s]})
    assert engine.model.ops is reference
    compiling.try_compiling(engine.model, 256, lambda *given, **how: torch.compile(*given, backend="aot_eager", **how))
    assert (engine.model.compiled_feed_forward is not None) == (compiled_s == 1)
    assert answers(engine, 3, prompts) == greedy_tokens(tiny, prompts, 3)


@pytest.mark.parametrize(
    ("compiler", "notice"),
    [
        (mock.Mock(side_effect=OSError("no compiler")), "no compiler"),
        (lambda function, **how: lambda *given: function(*given) * 1.1, "differs from the reference"),
    ],
    ids=["fails", "wrong"],
)
def test_a_compiler_that_fails_or_is_wrong_is_passed_over(tiny, compiler, notice):
    model = as_on_a_gpu(tiny, attention_backend="reference").model
    choosing.forget_choices()
    compiling.try_compiling(model, 256, compiler)
    assert model.compiled_feed_forward is None
    assert notice in choosing.choices_made()[0].notices()[0]


def test_offloaded_tensors_take_no_memory_and_come_back_under_their_views():
    whole = torch.arange(12.0).clone().view(3, 4)
    row, offloader = whole[1], WeightOffloader((whole, (None, whole[2]), 1e-5))
    assert whole.untyped_storage().nbytes() == 0
    offloader.restore()
    assert row.tolist() == [4, 5, 6, 7]
