"""A second tier on the real engine. Whatever has become of its entries, the tokens are right."""

import math
import os
import random
import shutil

import pytest

from testbed import LLM, InputError, benchmark, simulate
from testbed.policy import RankedEviction
from testbed.policy.core.output import SchedulerOutput, SwapCopy
from testbed.policy.request import OffloadedKV, Request
from testbed.real.connectors.direct import DirectConnector
from tests.real.oracle import greedy_tokens
from tests.real.replicas import PROMPT
from tests.real.tiny import generated, make_tiny_llama


def hits(model, folder, **settings):
    """Of a new engine, whose answer is checked."""
    llm = LLM(model, kv_tier="shared", kv_tier_dir=folder, **{"kv_tier_gib": 1} | settings)
    assert generated(llm, [PROMPT], 8) == greedy_tokens(model, [PROMPT], 8)
    return llm._engine.tally["tier_tokens"]


def in_order(folder):
    """The first block's entry is the last to be touched."""
    return sorted(folder.glob("*.kv"), key=lambda path: -path.stat().st_mtime_ns)


def flip_a_bit(path, _):
    content = bytearray(path.read_bytes())
    content[-100] ^= 64
    path.write_bytes(content)


DAMAGE = {
    "missing": lambda path, _: path.unlink(),
    "cut short": lambda path, _: os.truncate(path, 5000),
    "empty": lambda path, _: os.truncate(path, 0),
    "a bit flipped": flip_a_bit,
    "another block's": lambda path, other: shutil.copy(other, path),
    "a pipe": lambda path, _: (path.unlink(), os.mkfifo(path)),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_bad_entry_is_computed_again_and_replaced(tiny, tmp_path, damage):
    assert hits(tiny, tmp_path) == 0
    entries = in_order(tmp_path)
    damage(entries[2], entries[0])
    assert [hits(tiny, tmp_path), hits(tiny, tmp_path)] == [32, 96]


def test_another_models_entries_are_not_hit_though_its_config_and_folder_are_the_same(tmp_path):
    folder = tmp_path / "kv"
    assert hits(make_tiny_llama(tmp_path / "first"), folder) == 0
    assert hits(make_tiny_llama(tmp_path / "second", seed=1), folder) == 0
    assert hits(shutil.copytree(tmp_path / "first", tmp_path / "moved"), folder) == 96


def test_a_flag_that_changes_no_kv_loses_no_hits(tiny, tmp_path):
    assert [hits(tiny, tmp_path), hits(tiny, tmp_path, quantize_activations=False)] == [0, 96]


def test_a_full_folder_keeps_a_prompts_start_and_the_users_own_files(tiny, tmp_path):
    (tmp_path / "notes.kv").write_text("mine" * 100_000)
    small = {"kv_tier_gib": 4.5 * 8228 / 2**30}
    assert [hits(tiny, tmp_path, **small), hits(tiny, tmp_path, **small)] == [0, 64]
    assert len(list(tmp_path.glob("*.kv"))) == 5


def test_a_host_tier_gets_the_simulators_hits(tiny):
    load = {"model": tiny, "input_len": 100, "output_len": 3, "shared_prefix_len": 64, "num_prefixes": 5}
    load |= {"num_blocks": 10, "kv_tier": "host", "num_prompts": 30, "max_concurrency": 1, "request_rate": "inf"}
    real, simulated = benchmark(**load), simulate(step_time="1ms", block_size=16, **load)
    assert real.requests.cached_tokens.tolist() == simulated.requests.cached_tokens.tolist()
    assert real.summary["tier_tokens"] == simulated.summary["tier_tokens"] > 0


def test_a_folder_that_cannot_be_used_is_refused(tiny):
    with pytest.raises(InputError, match="--kv-tier-dir"):
        LLM(tiny, kv_tier="shared", kv_tier_dir=tiny / "config.json")


@pytest.mark.parametrize("first_block", [0, 2, 3])
def test_a_direct_pull_skips_the_blocks_that_the_decode_replica_has(first_block):
    names = [bytes([block]) * 32 for block in range(3)]
    sender = DirectConnector(32, sends=True)
    sender.offer(Request(0, 48, 1, keeps_blocks=True), names, lambda blocks: [names[block] for block in blocks])
    assert DirectConnector(32, sends=False).pull(sender.address, names[-1], first_block) == names[first_block:]


class MovesEverything(RankedEviction):
    writes_through = False

    def rank(self, run):
        return 0

    def request_finished(self, request, cache):
        cache.offload(request)
        if request.prompt_tokens % 2:
            cache.prefetch(request, cache.now_ns + 1, pin_until_ns=math.inf if request.prompt_tokens % 3 else 0)


@pytest.mark.parametrize("mode", ["recompute", "swap"])
def test_offloads_prefetches_and_pins_move_real_kv_and_change_no_token(tiny, mode):
    pool = {"kv_tier": "host", "kv_tier_gib": 1, "num_blocks": 12, "max_model_len": 128}
    llm = LLM(tiny, eviction=MovesEverything, preemption_mode=mode, **pool)
    prompts = [random.Random(length).choices(range(3, 250), k=length) for length in (33, 34, 35, 36, 37, 39)]
    expected = greedy_tokens(tiny, prompts, 30)
    for _ in range(2):
        assert generated(llm, prompts, 30) == expected
    assert llm._engine.tally["tier_tokens"] >= 6 * 32
    assert llm._engine.scheduler.integrity_errors() == []


def test_a_prefetched_block_that_a_swap_has_taken_since_is_not_written(tiny):
    llm = LLM(tiny, kv_tier="host", kv_tier_gib=1, eviction=MovesEverything)
    generated(llm, [PROMPT[:33]], 2)
    engine = llm._engine
    engine.scheduler.next_plan(engine.scheduler.now_ns + 1)
    ((taken, kept), _) = engine.connector._incoming[0]
    plan = SchedulerOutput(0)
    plan.copies = [SwapCopy(OffloadedKV(16), False, 16, 0, [taken])]
    ((block_ids, kv),) = engine.connector.take_incoming(plan)
    assert (block_ids, len(kv)) == ([kept], 1)
