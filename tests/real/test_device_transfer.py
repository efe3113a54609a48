"""KV from device to device, with shared memory in place of CUDA IPC. Whatever goes wrong, the tokens are right."""

import multiprocessing
import time
from types import SimpleNamespace

import pytest
import torch

from testbed.config.settings import Settings
from testbed.real.connectors import device_transfer, direct_receiver, direct_sender, scheduler, shared_buffer
from testbed.real.connectors.device_transfer import DeviceReceiver
from testbed.real.connectors.direct_receiver import DEVICE_TO_DEVICE, THROUGH_HOST
from testbed.real.connectors.mover import ConnectorMover
from testbed.real.engine import Engine
from tests.real.oracle import greedy_tokens
from tests.real.replicas import PROMPT, decode, finish, new_state, prefilled, pull, replica, routes, serve_prefill

BLOCK_BYTES = 8192
# Each of the prompt's six blocks comes in a chunk, or as an entry on the socket.
ALL_ON_DEVICE, ALL_ON_HOST = "dddddd", "hhhhhh"


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """Chunks of four blocks, and a trial that the right route wins, however busy the machine is."""
    monkeypatch.setattr(device_transfer, "CHUNK_BYTES", 4 * BLOCK_BYTES)
    monkeypatch.setattr(direct_sender, "_MAX_TRIAL_BLOCKS", 6)
    take_times(monkeypatch, device_s=1)


def take_times(monkeypatch, device_s):
    monkeypatch.setattr("testbed.kernels.choosing.timer", lambda work, *_: work)
    times_s = {THROUGH_HOST: [2], DEVICE_TO_DEVICE: [device_s]}
    monkeypatch.setattr("testbed.kernels.choosing.time_in_turns", lambda timers: times_s)


@pytest.fixture(scope="module")
def expected(tiny):
    return greedy_tokens(tiny, [PROMPT], 8)[0]


def until(condition):
    deadline_s = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline_s
        time.sleep(0.002)


def after_trial(model, address):
    """A decode replica that has made its choice for this sender."""
    engine = replica(model, "decode")
    pull(engine, address)
    until(lambda: address in engine.connector.direct.receiver.choices)
    return engine, engine.connector.direct.receiver.choices[address]


def test_kv_from_another_process_gives_transformers_tokens_and_a_lost_sender_is_let_go(tiny, expected, capsys):
    ours, theirs = multiprocessing.Pipe()
    arguments = (tiny, device_transfer.CHUNK_BYTES, theirs)
    process = multiprocessing.get_context("spawn").Process(target=serve_prefill, args=arguments, daemon=True)
    process.start()
    theirs.close()
    try:
        address = ours.recv()
        engine, _ = after_trial(tiny, address)
        assert decode(engine, address) == (ALL_ON_DEVICE, 96, expected)
    finally:
        process.kill()
        process.join()
    assert f"{DEVICE_TO_DEVICE} (2.00 times as fast" in capsys.readouterr().err
    until(lambda: not engine.connector.direct.receiver._buffers)
    assert decode(engine, address) == ("", 0, expected)


def unmappable(*_):
    raise RuntimeError("peer access is not supported\nand more")


@pytest.mark.parametrize(
    ("fault", "notice"),
    [
        ("unavailable", "passed over: peer access is not supported."),
        ("wrong", "passed over: it differs from the reference."),
        ("slower", "no other candidate is clearly faster"),
        ("not offered", "passed over: that replica shares no buffer."),
    ],
)
def test_a_route_that_fails_its_trial_is_passed_over_with_a_notice(tiny, expected, monkeypatch, capsys, fault, notice):
    _sender, _, address = prefilled(tiny, shares=fault != "not offered")
    if fault == "unavailable":
        monkeypatch.setattr(device_transfer, "map_buffer", unmappable)
    if fault == "wrong":
        monkeypatch.setattr(device_transfer, "map_buffer", lambda _, size, device: torch.zeros(size, dtype=torch.uint8))
    if fault == "slower":
        take_times(monkeypatch, device_s=3)
    engine, choice = after_trial(tiny, address)
    assert (choice.picked, notice in capsys.readouterr().err) == (THROUGH_HOST, True)
    assert decode(engine, address) == (ALL_ON_HOST, 96, expected)


def test_a_device_that_cannot_share_says_so_at_start_up(tiny, monkeypatch):
    monkeypatch.setattr(device_transfer, "share_buffer", unmappable)
    assert "through host memory" in replica(tiny, "prefill")._setup.warnings[-1]


def test_blocks_beyond_the_memory_bound_go_through_the_host_until_room_is_freed(tiny, expected, monkeypatch):
    monkeypatch.setattr(scheduler, "receiver_bytes", lambda _: 3 * device_transfer.CHUNK_BYTES)
    _sender, _, address = prefilled(tiny)
    engine, _ = after_trial(tiny, address)
    waiting = new_state()
    engine.connector.direct.hand_to(waiting.request, pull(engine, address))
    assert decode(engine, address) == ("ddddhh", 96, expected)
    engine.add(waiting, 0)
    engine.abort(waiting.request, 0)
    for _ in range(2):
        assert decode(engine, address) == (ALL_ON_DEVICE, 96, expected)


def test_blocks_that_are_freed_during_a_pull_are_not_read(tiny, expected, monkeypatch):
    sender, request, address = prefilled(tiny)
    engine, _ = after_trial(tiny, address)
    copy = DeviceReceiver._copy

    @torch.inference_mode()
    def free_and_copy(*given):
        sender.free_held_blocks(request)
        sender.runner.executor.kv.fill_(torch.nan)
        return copy(*given)

    monkeypatch.setattr(DeviceReceiver, "_copy", free_and_copy)
    assert decode(engine, address) == ("dddd", 64, expected)


def test_a_chunk_that_was_read_after_the_sender_gave_up_does_not_count(tiny, expected, monkeypatch):
    sender, _, address = prefilled(tiny)
    engine, _ = after_trial(tiny, address)
    device_sender, copy = sender.connector.direct.sender._device_sender, DeviceReceiver._copy
    monkeypatch.setattr(direct_sender, "TIMEOUT_S", 0.3)

    @torch.inference_mode()
    def stall_and_copy(*given):
        with device_sender._buffer_lock:
            device_sender._buffer.fill_(255)
        direct_sender.TIMEOUT_S = 10
        return copy(*given)

    monkeypatch.setattr(DeviceReceiver, "_copy", stall_and_copy)
    assert decode(engine, address) == (ALL_ON_HOST, 96, expected)


def test_a_running_requests_blocks_move_from_device_to_device(tiny, expected):
    source, state = replica(tiny, "prefill"), new_state()
    source.add(state, 0)
    source.step(0, lambda: 0)
    address = source.connector.direct.address
    engine, _ = after_trial(tiny, address)
    ConnectorMover(source.connector, 16).offer(state.request, 7, 100)
    mover, moved = ConnectorMover(engine.connector, 16), new_state()
    tokens, entries = mover.pull(address, 7, 100).result()
    mover.resume(moved.request, entries, 0)
    assert (tokens, routes(entries), finish(engine, moved)) == (96, ALL_ON_DEVICE, expected)


def test_a_pull_without_the_token_gets_no_handle_and_no_block(tiny):
    _sender, _, address = prefilled(tiny)
    port, token = address.split()
    engine, choice = after_trial(tiny, f"{port} {'0' * len(token)}")
    assert (choice.picked, pull(engine, f"{port} {'0' * len(token)}")) == (THROUGH_HOST, [])


def test_a_gpus_handle_has_the_fields_that_torch_reopens_it_from(monkeypatch):
    """`reduce_tensor` and `rebuild_cuda_tensor` of torch pass the same eight values, in this order."""
    shared = (3, b"allocation", 64, 512, b"/counter", 5, b"event", True)
    storage, opened = torch.zeros(64, dtype=torch.uint8).untyped_storage(), []
    empty = torch.empty
    monkeypatch.setattr(torch, "empty", lambda size, dtype, device: empty(size, dtype=dtype))
    monkeypatch.setattr(torch.UntypedStorage, "_share_cuda_", lambda _: shared)
    monkeypatch.setattr(torch.UntypedStorage, "_new_shared_cuda", lambda *given: opened.extend(given) or storage)
    _, handle = shared_buffer.share_buffer(64, torch.device("cuda:3"))
    msgpack = direct_receiver.msgspec.msgpack
    handle = msgpack.decode(msgpack.encode(handle), type=shared_buffer.Handle)
    assert len(shared_buffer.map_buffer(handle, 64, torch.device("cuda:1"))) == 64
    assert opened == [1, *shared[1:6], b"", False]
    with pytest.raises(ValueError, match="differ in size"):
        shared_buffer.map_buffer(handle, 128, torch.device("cuda:1"))


@pytest.mark.parametrize(("role", "chunks"), [("prefill", 3), ("decode", 10), ("combined", 0)])
def test_the_pool_leaves_room_for_transfers_on_a_gpu(role, chunks):
    gpu = SimpleNamespace(is_gpu=True, memory_bytes=640 * device_transfer.CHUNK_BYTES)
    assert scheduler.transfer_bytes(Settings(), role, gpu) == chunks * device_transfer.CHUNK_BYTES


def test_the_pool_is_smaller_by_what_transfers_need(tiny, monkeypatch):
    settings = Settings(model=str(tiny), device="cpu", block_size=16, gpu_memory_utilization=0.01)
    whole = Engine(settings, "decode", ignores_eos=True).config.num_blocks
    monkeypatch.setattr("testbed.real.engine.transfer_bytes", lambda *_: 10 * BLOCK_BYTES - 1)
    assert Engine(settings, "decode", ignores_eos=True).config.num_blocks == whole - 10
