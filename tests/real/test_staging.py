"""Inputs that are kept from step to step, checked by a model whose next token is a checksum of all that it can read."""

import gc
import random
import zlib

import pytest
import torch

from testbed import SamplingParams
from testbed.config.settings import Settings
from testbed.policy.kv_cache.keys import TokenKeys
from testbed.policy.request import FinishReason, Request
from testbed.real.engine import Engine
from testbed.real.output_processor import FIXED_LENGTH, RequestState
from testbed.real.worker.graphs.pieces import PiecewiseGraphs
from tests.real.test_gpu_path import as_on_a_gpu

BLOCK_SIZE, TOKENS, STOP = 4, 23, 7


def next_token(context):
    return zlib.crc32(bytes(context)) % TOKENS


def with_checksums(engine):
    cache = {}

    def forward(token_ids, positions, kv, batch, wanted=None):
        cache.update(zip(batch.slots.tolist(), zip(positions.tolist(), token_ids.tolist(), strict=True), strict=True))
        states, starts = torch.zeros(len(token_ids), 1, dtype=torch.int64), batch.query_start.tolist()
        for at, (row, length) in enumerate(zip(batch.table_rows.tolist(), batch.seq_lens.tolist(), strict=True)):
            table = batch.block_tables[row].tolist()
            read = [
                cache[table[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE] for position in range(length)
            ]
            assert [position for position, _ in read] == list(range(length))
            assert length <= batch.max_seq_len
            assert starts[at + 1] - starts[at] <= batch.max_query_len
            states[starts[at + 1] - 1] = next_token(token for _, token in read)
        return states if wanted is None else states[wanted]

    engine.model.forward = forward
    engine.model.logits = lambda states, out: out.zero_().scatter_(1, states.long(), 1)
    return engine


def expected(prompt, count, stops, never_repeats):
    tokens = list(prompt)
    for _ in range(count):
        barred = tokens[len(prompt) :] if never_repeats else []
        tokens.append(next(token for token in (next_token(tokens), *range(count)) if token not in barred))
        if tokens[-1] in stops:
            break
    return tokens


@pytest.mark.parametrize("on_a_gpu", [False, True])
@pytest.mark.parametrize("async_scheduling", [False, True])
@pytest.mark.parametrize("caching", [False, True])
def test_requests_that_come_and_go_read_their_own_context(tiny, monkeypatch, on_a_gpu, async_scheduling, caching):
    # Piecewise graphs do not call the forward pass that the checksums replace.
    monkeypatch.setattr(PiecewiseGraphs, "size_for", lambda graphs, tokens: None)
    settings = {"block_size": BLOCK_SIZE, "num_blocks": 30, "max_model_len": 60, "async_scheduling": async_scheduling}
    settings |= {"max_num_batched_tokens": 10, "max_num_seqs": 8, "enable_prefix_caching": caching}
    if not caching:
        # Then one that was preempted may lose its row, and be left with one token to compute in another.
        settings |= {"long_prefill_token_threshold": 2, "scheduler": "priority", "max_num_seqs": 4, "num_blocks": 16}
    engine = as_on_a_gpu(tiny, **settings) if on_a_gpu else Engine(Settings(model=str(tiny), device="cpu", **settings))
    rng, wanted, aborted = random.Random(0), {}, {}
    with_checksums(engine)
    while len(wanted) < 120 or engine.scheduler.has_work:
        if len(wanted) < 120 and engine.scheduler.num_waiting < 2:
            tokens, count = [rng.randrange(2) for _ in range(rng.randint(1, 20))], rng.randint(1, 40)
            ending = {"ignore_eos": rng.random() < 0.5, "stop_token_ids": rng.choice([[], [STOP]])}
            params = SamplingParams(temperature=0, presence_penalty=rng.choice([0, 0, 0, 2]), **ending)
            stops = {*params.stop_token_ids, *(() if params.ignore_eos else engine.model.config.eos_token_ids)}
            request = Request(len(wanted), len(tokens), count, TokenKeys(tokens), priority=-len(wanted))
            generation = RequestState(request, tokens, params)
            wanted[generation] = expected(tokens, count, stops, params.presence_penalty)
            engine.add(generation, 0)
        if rng.random() < 0.05 and (live := [state for state in wanted if not state.request.finish_reason]):
            engine.abort((victim := rng.choice(live)).request, 0)
            aborted[victim] = len(victim.token_ids)
        if engine.scheduler.has_work:
            engine.step(0, lambda: 0)
    assert [state.token_ids for state in wanted] == [tokens[: aborted.get(state)] for state, tokens in wanted.items()]
    assert {state.request.finish_reason for state in wanted} == set(FinishReason) - {FinishReason.REJECTED}
    assert sum(state.request.preemptions for state in wanted) > 10


def test_decodes_that_have_ended_are_not_kept_while_only_prompts_follow(tiny):
    engine = Engine(Settings(model=str(tiny), device="cpu"))
    for answers in ([9] * 20, [1], [1]):
        for index, count in enumerate(answers):
            tokens = [5] * 3
            engine.add(
                RequestState(Request(index, 3, count, TokenKeys(tokens), tenant="kept"), tokens, FIXED_LENGTH), 0
            )
        while engine.scheduler.has_work:
            engine.step(0, lambda: 0)
    gc.collect()
    assert [found.max_tokens for found in gc.get_objects() if type(found) is Request and found.tenant == "kept"] == [1]
