"""Our forward pass against transformers'."""

from functools import partial
from itertools import accumulate

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from testbed.config.settings import Settings
from testbed.kernels.interface import AttentionBatch
from testbed.real.models.loader import load_model
from tests.real.tiny import EOS_TOKEN_ID, make_tiny_llama

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
BLOCK_SIZE = 4
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
VARIANTS = {
    "grouped": {},
    "ungrouped": {"num_key_value_heads": 4},
    "explicit-head-dim": {"head_dim": 24},
    "tied": {"tie_word_embeddings": True},
    "attention-bias": {"attention_bias": True},
    "mlp-bias": {"mlp_bias": True},
    "norm-eps": {"rms_norm_eps": 0.01},
    "linear-rope": {"rope_parameters": {"rope_type": "linear", "rope_theta": 1000.0, "factor": 4.0}},
    "llama3-rope": {"rope_parameters": LLAMA3_ROPE},
    "mistral": {"family": "mistral", "sliding_window": 21},
    "qwen2": {"family": "qwen2"},
    "qwen2-windows": {"family": "qwen2", "use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    "qwen3": {"family": "qwen3", "head_dim": 24, "tie_word_embeddings": True},
}


def load(folder, dtype="float32", **settings):
    return load_model(Settings(model=str(folder), dtype=dtype, **settings), DEVICE)[0]


def step(model, kv, chunks, wanted=None):
    """Logits for each (tokens, number already computed, block table), all in one batch, or for the `wanted` places."""
    positions = [range(done, len(tokens)) for tokens, done, _ in chunks]
    tables = [table for _, _, table in chunks]
    widest = max(map(len, tables))

    def tensor(values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype, device=model.device)

    batch = AttentionBatch(
        query_start=tensor([0, *accumulate(map(len, positions))]),
        seq_lens=tensor([span.stop for span in positions]),
        block_tables=tensor([[*table, *[0] * (widest - len(table))] for table in tables]),
        table_rows=tensor(range(len(tables))),
        slots=tensor(
            [
                table[p // BLOCK_SIZE] * BLOCK_SIZE + p % BLOCK_SIZE
                for span, table in zip(positions, tables, strict=True)
                for p in span
            ]
        ),
        max_query_len=max(map(len, positions)),
        max_seq_len=max(span.stop for span in positions),
    )
    token_ids = tensor([token for tokens, done, _ in chunks for token in tokens[done:]])
    inputs = token_ids, tensor([p for span in positions for p in span]), kv, batch
    if wanted is not None:
        states = model.forward(*inputs, tensor(wanted))
        return model.logits(states).cpu() if wanted else states
    hidden = model.forward(*inputs)
    return model.logits(hidden).cpu().split([len(span) for span in positions])


def poisoned_kv(model):
    return model.allocate_kv(64, BLOCK_SIZE).fill_(torch.nan)


def random_tokens(count, seed):
    return torch.randint(3, 259, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


@torch.no_grad()
def expected_logits(folder, tokens, dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)(torch.tensor([tokens])).logits[0].float()


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_tiny_llama(tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize("variant", VARIANTS)
def test_chunks_and_decodes_in_mixed_batches_give_transformers_logits(tmp_path, variant):
    folder = make_tiny_llama(tmp_path / "whole", **VARIANTS[variant])
    AutoModelForCausalLM.from_pretrained(folder).save_pretrained("sharded", max_shard_size="80KB")
    for settings in ({}, {"enforce_eager": True}, {"attention_backend": "reference"}):
        check_mixed_batches(load("sharded", **settings), folder)


def check_mixed_batches(model, folder):
    kv = poisoned_kv(model)
    long, short = random_tokens(90, seed=1), random_tokens(12, seed=2)
    long_table, short_table = range(63, 17, -2), [2, 40, 8]

    steps = [
        step(model, kv, [(long[:30], 0, long_table), (short[:10], 0, short_table)]),
        step(model, kv, [(long[:89], 30, long_table), (short[:11], 10, short_table)]),
        step(model, kv, [(long, 89, long_table), (short, 11, short_table)]),
    ]

    for tokens, pieces in zip([long, short], zip(*steps, strict=True), strict=True):
        assert_close(torch.cat(pieces), expected_logits(folder, tokens))


@pytest.mark.parametrize("threads", [1, 2])
def test_a_step_long_enough_to_be_shared_out_by_tokens_gives_transformers_logits(folder, threads, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    model, prompts = load(folder), [random_tokens(count, seed=count) for count in (120, 91)]

    both = step(model, poisoned_kv(model), [(tokens, 0, range(at, 64, 2)) for at, tokens in enumerate(prompts)])

    for tokens, logits in zip(prompts, both, strict=True):
        assert_close(logits, expected_logits(folder, tokens))


@pytest.mark.parametrize("settings", [{}, {"enforce_eager": True}])
def test_tokens_whose_states_are_not_wanted_still_leave_their_keys_and_values(tmp_path, settings):
    folder = make_tiny_llama(tmp_path / "whole", **VARIANTS["mistral"])
    model, long, short = load(folder, **settings), random_tokens(90, seed=1), random_tokens(12, seed=2)
    kv, long_table = poisoned_kv(model), range(63, 17, -2)

    assert not len(step(model, kv, [(long[:70], 0, long_table)], wanted=[]))
    logits = step(model, kv, [(long, 70, long_table), (short, 0, [2, 40, 8])], wanted=[31, 19, 20, 3])

    assert_close(logits, torch.cat([expected_logits(folder, prompt) for prompt in (long, short)])[[101, 89, 90, 73]])


def test_a_sequence_reads_blocks_that_a_later_one_fills_in_the_same_batch(folder):
    model = load(folder)
    prefix = random_tokens(2 * BLOCK_SIZE, seed=1)
    reader, writer = [*prefix, 5, 6, 7], [*prefix, 8]

    logits, _ = step(model, poisoned_kv(model), [(reader, len(prefix), [9, 3, 4]), (writer, 0, [9, 3, 5])])

    assert_close(logits, expected_logits(folder, reader)[len(prefix) :])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_is_about_as_accurate_as_in_transformers(folder, dtype):
    model = load(folder, dtype)
    tokens = random_tokens(80, seed=1)
    exact = expected_logits(folder, tokens)

    (logits,) = step(model, poisoned_kv(model), [(tokens, 0, range(20))])

    assert logits.dtype == torch.float32
    assert (logits - exact).norm() < 2 * (expected_logits(folder, tokens, model.dtype) - exact).norm()


def test_a_trained_model_in_bfloat16_is_within_twice_the_error_of_transformers():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokens = AutoTokenizer.from_pretrained(name).encode(
        "The keeper climbed the stairs, counted the ships, and lit the lamp."
    )
    model, exact = load(name, "bfloat16"), expected_logits(name, tokens)
    (logits,) = step(model, poisoned_kv(model), [(tokens, 0, range(20))])
    assert (logits - exact).norm() < 2 * (expected_logits(name, tokens, torch.bfloat16) - exact).norm()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_kv_bytes_per_token_is_what_the_cache_takes(folder, dtype):
    model = load(folder, dtype)
    assert model.allocate_kv(5, 3).nbytes == 15 * model.kv_bytes_per_token


@pytest.mark.parametrize("tied", [False, True])
def test_the_tiny_model_is_varied_and_depends_on_early_context(tmp_path, tied):
    """Tests of the engine would pass whatever it did to the cache if this were not so."""
    model = AutoModelForCausalLM.from_pretrained(make_tiny_llama(tmp_path, tie_word_embeddings=tied))
    shared = random_tokens(28, seed=1)
    prompts = torch.tensor([random_tokens(4, seed) + shared for seed in (2, 3)])

    first, second = model.generate(prompts, max_new_tokens=32, min_new_tokens=32)[:, 32:].tolist()

    assert len(set(first)) > 16
    assert first[:8] != second[:8]


def test_the_tiny_tokenizer_loads_and_chats(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "the é"}], add_generation_prompt=True)
    assert tokenizer.decode(chat["input_ids"]) == "<|start|>user\nthe é<|end|><|start|>assistant\n"
    assert EOS_TOKEN_ID in chat["input_ids"]
