"""Captures of CUDA graphs, on a stand-in for torch that records the calls."""

import gc
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from testbed.kernels import capturing, timing

GPU = torch.device("cuda", 0)


@pytest.fixture
def fake(monkeypatch):
    graphs = []
    graph_class = torch.cuda.CUDAGraph
    fake_torch = mock.MagicMock()
    fake_torch.cuda.CUDAGraph = lambda: graphs.append(mock.create_autospec(graph_class, instance=True)) or graphs[-1]
    fake_torch.cuda.graph_pool_handle.side_effect = ["first pool", "second pool"]
    monkeypatch.setattr(capturing, "torch", fake_torch)
    monkeypatch.setattr(timing, "torch", fake_torch)
    monkeypatch.setattr(capturing, "_capture_stream", lambda device: "side stream")
    monkeypatch.setattr(capturing, "_invalidated_graphs", [])

    def is_capturing():
        return bool(graphs) and not graphs[-1].capture_end.called

    def invalidate():
        if is_capturing():
            graphs[-1].capture_end.side_effect = RuntimeError("a previous error")
            raise RuntimeError("the cause")

    return SimpleNamespace(torch=fake_torch, graphs=graphs, is_capturing=is_capturing, invalidate=invalidate)


def test_a_capture_is_local_to_its_thread_and_stream_and_survives_being_invalidated(fake):
    capture = capturing.CudaCapture(GPU)
    collecting = []

    with pytest.raises(RuntimeError, match="the cause"):
        capture([fake.invalidate])
    assert capture([lambda: collecting.append(gc.isenabled())]) == [fake.graphs[-1].replay]
    assert (collecting, gc.isenabled()) == ([True, False], True)
    fake.torch._C._cuda_endAllocateToPool.assert_called_once_with(0, "first pool")
    fake.torch.cuda.stream.assert_called_with("side stream")
    for graph, pool in zip(fake.graphs, ["first pool"] * 2 + ["second pool"] * 2, strict=True):
        graph.capture_begin.assert_called_once_with(pool, capture_error_mode="thread_local")
        graph.capture_end.assert_called_once_with()


def test_a_trial_whose_capture_is_invalidated_leaves_the_allocator_usable(fake):
    with pytest.raises(RuntimeError, match="the cause"):
        timing.timer(fake.invalidate, GPU, in_graph=True)
    fake.torch._C._cuda_endAllocateToPool.assert_called_once_with(0, "first pool")
    assert len(capturing._invalidated_graphs) == 1


def test_no_graph_uses_a_cublas_workspace_from_outside_its_pool(fake):
    workspace = {}
    fake.torch._C._cuda_clearCublasWorkspaces = workspace.clear
    used = []

    def multiply():
        # As in torch, the first product on a stream allocates the workspace, and later ones reuse it.
        workspace.setdefault("is_in_pool", fake.is_capturing())
        if fake.is_capturing():
            used.append(workspace["is_in_pool"])

    capture = capturing.CudaCapture(GPU)
    capture([multiply, multiply])
    # Freeing a graph frees the workspace.
    workspace.clear()
    capture([multiply])
    assert used == [True] * 3
