"""The adapters of other libraries' attention and the choice among them, with stand-ins for the CUDA kernels."""

import os
import random
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from testbed.errors import InputError
from testbed.kernels import choosing, timing
from testbed.kernels.attention import cudnn, flashinfer, gathering, selection
from testbed.kernels.attention.base import AttentionSpec
from testbed.kernels.attention.flash_attn import FlashAttention
from testbed.kernels.attention.library import AttentionSetup, Chunk
from testbed.kernels.attention.reference import ReferenceAttention
from testbed.kernels.attention.routing import PrefillRoute, Routes
from testbed.kernels.attention.torch_flash import TorchFlash
from testbed.kernels.attention.trial_steps import TrialStep
from testbed.kernels.quantization import to_cache
from tests.kernels import library_stand_ins as stand_ins

MIXED = (Chunk(1, 40), Chunk(1, 17), Chunk(30, 30), Chunk(16, 61), Chunk(45, 52))
DECODES = (Chunk(1, 40), Chunk(1, 16), Chunk(1, 1), Chunk(1, 0))


@pytest.fixture
def small_libraries(monkeypatch):
    """Has torch's kernels stood in for, and shrinks every size, so that short steps take all the paths."""
    monkeypatch.setattr(cudnn, "_SQUARES", (8, 16, 24, 32))
    monkeypatch.setattr(cudnn, "_TILE_QUERIES", 8)
    monkeypatch.setattr(cudnn, "_TILE_KEYS", (32, 16, 4))
    monkeypatch.setattr(cudnn, "_MERGE_KEYS", 0)
    monkeypatch.setattr(cudnn, "_MAX_WASTE", 100)
    monkeypatch.setattr(gathering, "MAX_GATHERED_KEYS", 100)
    monkeypatch.setattr(flashinfer, "_WORKSPACE_BYTES", 16)
    monkeypatch.setattr(selection, "_MIN_TIMED_QUERIES", 8)
    monkeypatch.setattr(selection, "_CHECKED_WINDOW_QUERIES", 8)
    monkeypatch.setattr(selection, "_CHECKED_PREFILLS", (MIXED,))
    monkeypatch.setattr(selection, "_DECODE_TRIAL", selection._Trial("decode attention", 0, (DECODES[:2],)))
    monkeypatch.setattr(selection, "_PREFILL_TRIALS", (selection._Trial("prefill attention", 100, (MIXED[2:3],)),))
    monkeypatch.setattr(timing, "_MAX_CALLS_PER_ROUND", 1)
    choosing.forget_choices()
    with stand_ins.torch_kernels():
        yield


pytestmark = pytest.mark.usefixtures("small_libraries")


def setup_with(window=0, kv_dtype=torch.float16, block_size=16, device="cpu"):
    return AttentionSetup(
        AttentionSpec(4, 2, 64, window), torch.float16, kv_dtype, block_size, 256, torch.device(device)
    )


def never(batch):
    raise AssertionError("The library left a sequence to our own kernel")


def routes_to(library):
    return Routes(library if library.can_decode(library.setup) else None, (PrefillRoute(1, library),))


def poison(step, setup):
    """Writes NaN to every slot that no query may read, once the reference has run."""
    assert step.is_right(ReferenceAttention(setup.spec).prepare_own(step.batch))
    batch = step.batch
    is_read = torch.zeros(len(step.caches[0]), setup.block_size, dtype=torch.bool)
    for row, count, seq_len in zip(
        batch.table_rows, batch.query_start.diff().tolist(), batch.host.seq_lens, strict=True
    ):
        positions = torch.arange(seq_len - Chunk(count, seq_len).visible_keys(setup.spec.window), seq_len)
        is_read[batch.block_tables[row, positions // setup.block_size], positions % setup.block_size] = True
    for cache in step.caches:
        cache.transpose(1, 2)[~is_read] = to_cache(torch.tensor(torch.nan), cache.dtype)


@pytest.mark.parametrize("options", [{}, {"window": 20}, {"kv_dtype": torch.uint8}, {"kv_dtype": torch.int8}], ids=str)
@pytest.mark.parametrize(
    ("module", "library_class", "block_size", "is_paged"),
    [
        (None, TorchFlash, 5, False),
        ("flash_attn", FlashAttention, 16, False),
        ("flash_attn", FlashAttention, 256, True),
        ("flash_attn_interface", FlashAttention, 5, True),
        ("vllm.vllm_flash_attn", FlashAttention, 16, True),
        ("vllm.vllm_flash_attn", FlashAttention, 8, False),
        ("flashinfer", flashinfer.FlashInfer, 16, True),
    ],
)
def test_each_library_agrees_with_the_reference(monkeypatch, module, library_class, block_size, is_paged, options):
    if module:
        stand_ins.install(monkeypatch, module)
    setup = setup_with(block_size=block_size, **options)
    assert not library_class.why_unusable(setup)
    routes = routes_to(library_class(setup))
    if "kv_dtype" not in options:
        assert bool(routes.decode) == is_paged
    for chunks in (MIXED, DECODES) if routes.decode else (MIXED[2:],):
        step = TrialStep(setup, chunks)
        if not is_paged:
            poison(step, setup)
        assert step.is_right(routes.prepare(step.batch, setup.spec.window, never))


@pytest.mark.parametrize("kv_dtype", [torch.float16, torch.uint8], ids=str)
def test_cudnn_agrees_on_any_chunk_with_only_the_plans_of_start_up(kv_dtype):
    setup = setup_with(kv_dtype=kv_dtype, block_size=5)
    routes = routes_to(cudnn.Cudnn(setup))
    plans = set(stand_ins.cudnn_plans)
    draw = random.Random(0).randint
    for _ in range(12):
        counts = [draw(2, 70), draw(1, 33)]
        step = TrialStep(setup, [Chunk(count, count + draw(0, 1) * draw(1, 120)) for count in counts])
        poison(step, setup)
        assert step.is_right(routes.prepare(step.batch, 0, never))
    assert stand_ins.cudnn_plans == plans


def test_cudnn_merges_one_key_with_thousands_in_bfloat16(monkeypatch):
    monkeypatch.setattr(cudnn, "_TILE_KEYS", (2048,))
    setup = setup_with(kv_dtype=torch.bfloat16)._replace(dtype=torch.bfloat16)
    step = TrialStep(setup, [Chunk(8, 4096 + 8)])
    assert step.is_right(cudnn.Cudnn(setup).prepare_prefill(step.batch))


def test_cudnn_takes_only_chunks_that_its_shapes_fit(monkeypatch):
    library = cudnn.Cudnn(setup_with())
    windowed = cudnn.Cudnn(setup_with(window=4096))
    monkeypatch.undo()
    assert all(map(library.takes, [Chunk(2048, 2048), Chunk(2016, 8064), Chunk(2040, 13_400), Chunk(20_000, 20_000)]))
    assert not any(map(library.takes, [Chunk(300, 300), Chunk(1100, 1100), Chunk(4, 9000), Chunk(512, 4096)]))
    assert [windowed.takes(Chunk(4096, seq_len)) for seq_len in (4096, 4097)] == [True, False]


@pytest.mark.parametrize("library_class", [TorchFlash, cudnn.Cudnn])
def test_torchs_operators_run_on_meta_tensors_and_so_read_nothing_on_the_host(library_class):
    step = TrialStep(setup_with(kv_dtype=torch.uint8), MIXED[2:])
    tensors = {name: value.to("meta") for name, value in vars(step.batch).items() if isinstance(value, torch.Tensor)}
    routes = routes_to(library_class(setup_with(kv_dtype=torch.uint8, device="meta")))
    attend = routes.prepare(replace(step.batch, **tensors), 0, never)
    output = attend(step.query.to("meta"), *(cache.to("meta") for cache in step.caches))
    assert (output.shape, output.dtype, output.is_contiguous()) == (step.query.shape, torch.float16, True)


def test_what_a_library_cannot_take_is_left_to_our_own_kernel():
    setup = setup_with()
    routes = routes_to(TorchFlash(setup))
    assert left_to_own(routes, [*MIXED, Chunk(9, 101), Chunk(3, 0)]) == [[40, 17], [101, 0]]
    # Their 143 keys are more than may be gathered at once.
    assert stand_ins.calls == {"torch_flash": 2}
    without_host = replace(TrialStep(setup, MIXED).batch, host=None)
    assert routes.prepare(without_host, 0, lambda batch: batch) is without_host


def left_to_own(routes, chunks):
    """Runs a step, and returns the context lengths of each part that our own kernel got."""
    setup = setup_with()
    step = TrialStep(setup, chunks)
    left = []

    def own(batch):
        left.append(batch.seq_lens.tolist())
        return ReferenceAttention(setup.spec).prepare_own(batch)

    stand_ins.calls.clear()
    assert step.is_right(routes.prepare(step.batch, 0, own))
    return left


def test_a_step_of_many_parts_keeps_the_library_for_its_costliest():
    routes = routes_to(TorchFlash(setup_with()))
    chunks = [Chunk(1, 17), Chunk(9, 9), Chunk(2, 101), Chunk(30, 30), Chunk(20, 20), Chunk(2, 102), Chunk(32, 32)]
    assert left_to_own(routes, chunks) == [[17], [9, 101], [102, 32]]


def test_two_steps_of_flashinfer_do_not_share_a_plan(monkeypatch):
    stand_ins.install(monkeypatch, "flashinfer")
    library = flashinfer.FlashInfer(setup_with())
    steps = [TrialStep(library.setup, chunks) for chunks in (MIXED[2:], MIXED[3:])]
    event = mock.Mock()
    monkeypatch.setattr(library, "_record_event", lambda: event)
    prepared = [library.prepare_prefill(step.batch) for step in steps]
    assert all(map(TrialStep.is_right, steps, prepared))
    # As two parts of one step, the second would wait for the whole step before.
    assert event.synchronize.call_count == 0
    prepared.clear()
    library.prepare_prefill(steps[0].batch)
    assert event.synchronize.call_count == 1


def select(monkeypatch, name=None, setup=None, **costs_s):
    """Selects on a clock that each kernel's calls move by its cost. Ours costs 1."""
    setup = setup or setup_with()
    own = ReferenceAttention(setup.spec).prepare_own

    def counted(batch):
        return lambda *tensors: stand_ins.calls.update(["own"]) or own(batch)(*tensors)

    def clock_s():
        return sum(count * costs_s.get(kernel.replace(" ", "_"), 1) for kernel, count in stand_ins.calls.items())

    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=clock_s))
    routes = selection.select_routes(setup, "triton", counted, name)
    return routes, {choice.subject: choice for choice in choosing.choices_made()}


def test_auto_picks_for_prefill_and_decode_apart_and_a_mixed_step_uses_both(monkeypatch):
    stand_ins.install(monkeypatch, "flashinfer")
    stand_ins.install(monkeypatch, "flashinfer_jit_cache")
    routes, choices = select(monkeypatch, torch_flash=0.5, cudnn=0.8, flashinfer=2, flashinfer_decode=0.25)
    assert [choice.describe() for choice in choices.values()] == [
        "decode attention: flashinfer (4.00 times as fast as triton)",
        "prefill attention: torch_flash (2.00 times as fast as triton)",
        "prefill attention at lengths that fit cudnn: torch_flash (no other candidate is clearly faster)",
    ]
    step = TrialStep(setup_with(), MIXED[:4])
    stand_ins.calls.clear()
    assert step.is_right(routes.prepare(step.batch, 0, never))
    assert stand_ins.calls == {"flashinfer decode": 1, "torch_flash": 1}


def test_auto_copies_no_long_context_for_fewer_queries_than_it_timed(monkeypatch):
    routes, _ = select(monkeypatch, torch_flash=0.5, cudnn=2)
    assert left_to_own(routes, [Chunk(7, 90), Chunk(4, 60)]) == [[90, 60]]
    assert left_to_own(routes, [Chunk(4, 60), Chunk(7, 90), Chunk(8, 90), Chunk(3, 5)]) == [[60, 90]]


def test_steps_that_cudnn_fits_badly_go_to_the_next_fastest(monkeypatch):
    monkeypatch.setattr(cudnn, "_MAX_WASTE", 1.3)
    # It does not fit the second, and so would lose on average if that were left to our own kernel.
    timed = ((Chunk(30, 30),), (Chunk(26, 26),))
    monkeypatch.setattr(selection, "_PREFILL_TRIALS", (selection._Trial("prefill attention", 100, timed),))
    routes, choices = select(monkeypatch, torch_flash=0.5, cudnn=0.4)
    assert choices["prefill attention"].picked == "torch_flash"
    assert choices["prefill attention at lengths that fit cudnn"].picked == "cudnn"
    assert routes.scratch_bytes(10**4) >= TorchFlash(setup_with()).scratch_bytes(10**4)
    for lengths, library in (([32], "cudnn"), ([26], "torch_flash"), ([32, 26, 26], "torch_flash")):
        assert left_to_own(routes, [Chunk(length, length) for length in lengths]) == []
        assert set(stand_ins.calls) == {library}


def test_only_the_flag_lets_flashinfer_compile(monkeypatch):
    compiled = []
    plan = stand_ins.PrefillWrapper.plan

    def compiling(*arguments, **options):
        if os.environ.get("FLASHINFER_DISABLE_JIT"):
            raise RuntimeError("JIT compilation is disabled via FLASHINFER_DISABLE_JIT")
        compiled.append(plan(*arguments, **options))

    stand_ins.install(monkeypatch, "flashinfer")
    monkeypatch.setattr(stand_ins.PrefillWrapper, "plan", compiling)
    _, choices = select(monkeypatch, flashinfer_decode=0.25)
    assert choices["decode attention"].reason == "the only candidate"
    stand_ins.install(monkeypatch, "flashinfer_jit_cache")
    _, choices = select(monkeypatch, flashinfer_decode=0.25)
    assert choices["decode attention"].picked == "flashinfer"
    assert "--attention-backend flashinfer" in choices["prefill attention"].passed_over["flashinfer"]
    assert not compiled
    select(monkeypatch, "flashinfer")
    assert compiled


def test_a_mask_aligned_to_the_top_left_is_passed_over_or_refused(monkeypatch):
    right = stand_ins.attention
    monkeypatch.setattr(stand_ins, "attention", lambda *given, **_: right(*given, top_left=True))
    routes, choices = select(monkeypatch, torch_flash=0.1, cudnn=2)
    assert routes.prefill == (PrefillRoute(100, None),)
    assert choices["prefill attention"].passed_over == {"torch_flash": "it differs from the reference"}
    with pytest.raises(InputError, match=r"--attention-backend torch_flash .* differs from the reference"):
        select(monkeypatch, "torch_flash")


def test_a_named_library_is_used_though_it_is_slower(monkeypatch):
    routes, choices = select(monkeypatch, "cudnn", cudnn=9)
    assert isinstance(routes.prefill[0].library, cudnn.Cudnn)
    assert [choice.picked for choice in choices.values()] == ["triton", "cudnn"]


@pytest.mark.parametrize(
    ("name", "setup", "message"),
    [
        ("flash_attn", setup_with(), "needs the package flash-attn"),
        ("torch_flash", setup_with()._replace(dtype=torch.float32), "needs --dtype bfloat16"),
        ("cudnn", setup_with(window=4), "no sliding window"),
    ],
)
def test_a_named_library_that_cannot_run_is_refused(monkeypatch, name, setup, message):
    with pytest.raises(InputError, match=f"--attention-backend {name} cannot run here: .*{message}"):
        select(monkeypatch, name, setup)
