"""Moves KV from another process's GPU: the next one if there is one, and otherwise the same."""

import multiprocessing
import tempfile
import threading
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection
from unittest import mock

import torch

from experiments.gpu.target import BLOCK, HEAD_DIM, KV_HEADS, Target, print_agreement
from experiments.harness import print_table
from testbed.real.connectors.device_transfer import CHUNK_BYTES, PoolBlocks
from testbed.real.connectors.direct_receiver import DEVICE_TO_DEVICE, THROUGH_HOST, DirectReceiver, name_and_values
from testbed.real.connectors.direct_sender import DirectSender, Offer
from testbed.real.connectors.entry_codec import HEADER_BYTES, NAME_BYTES, BlockLayout, encode_entries
from testbed.real.engine import Engine
from tests.real.replicas import decode, finish, new_state, prefilled, replica, routes
from tests.real.tiny import make_tiny_llama

OFFER_NAME = b"prompt".ljust(NAME_BYTES)
# Of Llama-3.1-8B: a prompt of 2,048 tokens, in a pool of more bytes than 32 bits can count.
LAYERS = 32
PROMPT_BLOCKS = 128
POOL_BLOCKS = 2200


def layout_for(shrink: int) -> BlockLayout:
    return BlockLayout((LAYERS // shrink, 2, KV_HEADS, BLOCK, HEAD_DIM), torch.bfloat16)


def serve(model: str, device: str, shrink: int, parent: Connection) -> None:
    """Offers a small model's prompt, and random blocks of a large one's size, until the parent sends a word."""
    _engine, _, engine_address = prefilled(model, device=device)
    layout = layout_for(shrink)
    pool_shape = (*layout.shape[:2], POOL_BLOCKS // shrink, *layout.shape[2:])
    pool = torch.empty(pool_shape, dtype=layout.dtype, device=device).uniform_()
    block_ids = torch.randperm(pool_shape[2])[: PROMPT_BLOCKS // shrink].tolist()
    names = [block.to_bytes(NAME_BYTES) for block in block_ids]

    def read_entries(positions: Sequence[int]) -> list[bytes]:
        wanted = [block_ids[position] for position in positions]
        blocks = torch.stack([layer.transpose(0, 1)[wanted].cpu() for layer in pool], dim=1)
        return encode_entries(blocks, [names[position] for position in positions])

    sender = DirectSender()
    sender.share_buffer(layout, pool.device)
    sender.offer(0, Offer(OFFER_NAME, len(names), read_entries, PoolBlocks(pool, block_ids, names, are_in_use=True)))
    parent.send((engine_address, sender.address))
    parent.recv()


def await_trial(receiver: DirectReceiver, address: str) -> str | None:
    """Waits for the receiver's choice. Returns why there is nothing to compare, if it kept to the host."""
    receiver.pull(address, bytes(NAME_BYTES), 0)
    while address not in receiver.choices:
        time.sleep(0.01)
    choice = receiver.choices[address]
    if choice.picked == DEVICE_TO_DEVICE:
        return None
    return " ".join([choice.describe(), *choice.notices()])


def between_processes(target: Target) -> None:
    """Compares both routes' bytes and speeds, and the tokens after a transfer with those of one engine."""
    ours, theirs = multiprocessing.Pipe()
    with tempfile.TemporaryDirectory() as folder:
        model = str(make_tiny_llama(folder))
        if target.is_rehearsal:
            # A process would take seconds to start, and a CPU can map its own buffer.
            threading.Thread(target=serve, args=(model, "cpu", target.shrink, theirs), daemon=True).start()
            ours.poll(60)
        else:
            device = f"cuda:{(target.device.index + 1) % torch.cuda.device_count()}"
            multiprocessing.get_context("spawn").Process(target=serve, args=(model, device, 1, theirs)).start()
            theirs.close()
        engine = replica(model, "decode", str(target.device))
        engine_address, pool_address = ours.recv()
        try:
            compare(target, engine, engine_address, pool_address)
        finally:
            ours.send("done")


def compare(target: Target, engine: Engine, engine_address: str, pool_address: str) -> None:
    layout = layout_for(target.shrink)
    through_host = DirectReceiver(HEADER_BYTES + layout.size_bytes)
    on_device = DirectReceiver(HEADER_BYTES + layout.size_bytes)
    on_device.map_buffers(layout, target.device, 16 * CHUNK_BYTES)
    pool_reason = await_trial(on_device, pool_address)
    print(f"{on_device.choices[pool_address].describe()}.")
    # Blocks this small are as quick by either route, and the tokens are to be checked on the new one.
    times_s = {THROUGH_HOST: [2], DEVICE_TO_DEVICE: [1]}
    with mock.patch("testbed.kernels.choosing.time_in_turns", return_value=times_s):
        engine_reason = await_trial(engine.connector.direct.receiver, engine_address)
    pulled = {}
    rows = []
    for route, receiver in (("Through host memory", through_host), ("As chosen", on_device)):
        began_s = time.perf_counter()
        pulled[receiver] = entries = receiver.pull(pool_address, OFFER_NAME, 0)
        elapsed_s = time.perf_counter() - began_s
        rows.append([route, f"{elapsed_s * 1e3:.1f}", f"{len(entries) * layout.size_bytes / elapsed_s / 1e9:.1f}"])
    print_table([f"The KV of {PROMPT_BLOCKS // target.shrink * BLOCK} tokens", "ms", "GB/s"], rows)

    def same_bytes() -> bool:
        ours, theirs = (list(map(name_and_values, entries)) for entries in pulled.values())
        return ours == theirs and set(routes(pulled[on_device])) == {"d"}

    def same_tokens() -> bool:
        return decode(engine, engine_address) == ("dddddd", 96, finish(engine, new_state()))

    checks = {
        "The bytes of the host's route": lambda: pool_reason or same_bytes(),
        "The tokens of one engine": lambda: engine_reason or same_tokens(),
    }
    print_agreement("From device to device", checks)
