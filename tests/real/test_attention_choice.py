"""`--attention-backend`, and a whole engine whose attention other libraries take over."""

from typing import get_args

import pytest
import torch

from testbed import LLM
from testbed.config.groups.engine import AttentionBackendName
from testbed.config.settings import Settings
from testbed.errors import InputError
from testbed.kernels.backends import BACKEND_NAMES
from testbed.kernels.choosing import Choice, record
from testbed.real.engine import Engine
from testbed.real.models.attention.libraries import attention_scratch_bytes, select_attention_libraries
from testbed.real.models.decoder import Model
from testbed.real.worker.loaded_model import LoadedModel
from tests.kernels import library_stand_ins as stand_ins
from tests.kernels.test_attention_libraries import small_libraries  # noqa: F401
from tests.real.test_gpu_path import answers, as_on_a_gpu
from tests.real.tiny import make_tiny_llama


@pytest.mark.parametrize(
    ("given", "name"),
    [("FLASH_ATTN", "flash_attn"), ("FLASHINFER", "flashinfer"), ("TRITON_ATTN", "triton"), ("auto", None)],
)
def test_vllms_spellings_are_taken(given, name):
    assert Settings(attention_backend=given).attention_backend == name


def test_the_flag_lists_every_back_end():
    assert set(get_args(AttentionBackendName)) == {"auto", *BACKEND_NAMES}


@pytest.mark.parametrize(("name", "message"), [("cudnn", "needs a CUDA device"), ("FLEX_ATTENTION", "flashinfer")])
def test_a_back_end_that_cannot_run_is_refused(tiny, name, message):
    with pytest.raises(InputError, match=f"attention.backend.*{message}"):
        LLM(tiny, device="cpu", attention_backend=name)


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("windowed")
    return make_tiny_llama(folder, family="mistral", head_dim=64, sliding_window=24, num_hidden_layers=1)


@pytest.mark.usefixtures("small_libraries")
@pytest.mark.parametrize("name", ["torch_flash", "cudnn", "flash_attn", "flashinfer"])
def test_an_engine_with_chunks_prefix_hits_and_a_window_gives_the_references_logits(windowed, monkeypatch, name):
    stand_ins.install(monkeypatch, "flash_attn_interface")
    stand_ins.install(monkeypatch, "flashinfer")
    logits = []
    compute = Model.logits

    def noting(*arguments):
        logits.append(compute(*arguments).clone())
        return logits[-1]

    monkeypatch.setattr(Model, "logits", noting)
    engine = as_on_a_gpu(windowed, attention_backend="reference", dtype="float16", block_size=16)
    answers(engine, 3)
    expected = torch.cat(logits)
    engine.reset()
    # As on a GPU.
    engine.runner.executor.kv.data.zero_()
    assert attention_scratch_bytes(engine.model, 24) == 0
    select_attention_libraries(engine.model, Settings(attention_backend=name, block_size=16))
    assert (attention_scratch_bytes(engine.model, 24) > 0) == (name != "flashinfer")
    stand_ins.calls.clear()
    logits.clear()
    answers(engine, 3)
    assert stand_ins.calls[name]
    torch.testing.assert_close(torch.cat(logits), expected, atol=0.01 * float(expected.abs().max()), rtol=0)


def test_the_engine_prints_and_stores_its_own_choices(tiny, monkeypatch, capsys):
    new_worker = LoadedModel.new_worker

    def choosing(*arguments):
        record(Choice("sums", "new", "faster", passed_over={"other": "it differs"}))
        return new_worker(*arguments)

    monkeypatch.setattr(LoadedModel, "new_worker", choosing)
    record(Choice("another engine's", "old", "faster"))
    engine = Engine(Settings(model=str(tiny), device="cpu", attention_backend="reference", num_blocks=40))
    assert engine.describe()["hardware"]["kernels"] == ["sums: new (faster)"]
    assert "For sums, other is passed over: it differs." in engine.warnings
    assert capsys.readouterr().err == "For sums: new (faster)\n"
