"""Prefill and decode engines that are driven by hand. It imports little, since other processes start from it."""

import random

from testbed.config.settings import Settings
from testbed.policy.kv_cache.keys import TokenKeys
from testbed.policy.request import Request
from testbed.real.connectors import device_transfer
from testbed.real.engine import Engine
from testbed.real.output_processor import FIXED_LENGTH, RequestState

# Six full blocks, and four tokens more.
PROMPT = random.Random(0).choices(range(3, 250), k=100)


def replica(model, role, device="cpu", shares=True):
    """With `shares`, a CPU's shares a buffer as a GPU's does."""
    pool = {"num_blocks": 20, "block_size": 16, "max_model_len": 128, "enable_prefix_caching": False}
    engine = Engine(Settings(model=str(model), device=device, **pool), role, ignores_eos=True)
    if shares and device == "cpu":
        engine.connector.skip_host_memory(role, engine._setup)
    return engine


def new_state(max_tokens=8, **options):
    tokens = list(PROMPT)
    return RequestState(Request(0, len(tokens), max_tokens, TokenKeys(tokens), **options), tokens, FIXED_LENGTH)


def finish(engine, state):
    engine.add(state, 0)
    while engine.scheduler.has_work:
        engine.step(0, lambda: 0)
    return state.token_ids[len(PROMPT) :]


def prefilled(model, **options):
    """A prefill replica, the request whose blocks it keeps, and its address."""
    engine, state = replica(model, "prefill", **options), new_state(1, keeps_blocks=True)
    finish(engine, state)
    return engine, state.request, engine.connector.direct.address


def pull(engine, address):
    return engine.connector.pull(new_state().request, address).result()


def routes(entries):
    """A letter for each block: d if it came from device to device, and h if through the host."""
    return "".join("d" if isinstance(entry, device_transfer.DeviceEntry) else "h" for entry in entries)


def decode(engine, address):
    """The route of each block, how many tokens were not computed, and the answer."""
    state, entries = new_state(), pull(engine, address)
    engine.connector.direct.hand_to(state.request, entries)
    answer = finish(engine, state)
    return routes(entries), engine.tally.pop("transferred_tokens", 0), answer


def serve_prefill(model, chunk_bytes, parent):
    device_transfer.CHUNK_BYTES = chunk_bytes
    _engine, _, address = prefilled(model)
    parent.send(address)
    parent.recv()
