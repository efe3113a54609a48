import random

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

from testbed.serving.detokenizer import Detokenizer
from testbed.serving.params import SamplingParams
from tests.real.tiny import make_tiny_tokenizer

BYTE_LEVEL = make_tiny_tokenizer()


def sentencepiece_style_tokenizer():
    """As Llama 2's: a text's first space is dropped, and rare characters fall back to bytes."""
    tokens = ["▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocab = {token: i for i, token in enumerate(tokens)}
    backend = Tokenizer(models.BPE(vocab, [("▁", "a")], byte_fallback=True))
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return PreTrainedTokenizerFast(tokenizer_object=backend)


def feed(output, prompt="Say:", tokenizer=BYTE_LEVEL, **settings):
    """The final text, and what each push returned."""
    detokenizer = Detokenizer(tokenizer, tokenizer.encode(prompt), SamplingParams(**settings))
    token_ids = tokenizer.encode(output) if isinstance(output, str) else output
    matches = [detokenizer.push(token_id) for token_id in token_ids]
    detokenizer.finish()
    return detokenizer.text, matches


@pytest.mark.parametrize("tokenizer", [BYTE_LEVEL, sentencepiece_style_tokenizer()], ids=["bytes", "pieces"])
@pytest.mark.parametrize("prompt", ["a", "a 日本語の文"])
def test_text_grows_by_whole_characters_and_keeps_its_first_space(tokenizer, prompt):
    output = " a naïve 🦙 in 東京"
    detokenizer = Detokenizer(tokenizer, tokenizer.encode(prompt), SamplingParams())
    for token_id in tokenizer.encode(output):
        detokenizer.push(token_id)
        assert output.startswith(detokenizer.text)
    assert detokenizer.text == output


@pytest.mark.parametrize("skip", [True, False])
def test_any_tokens_after_any_prompt_decode_as_they_would_at_once(skip):
    rng = random.Random(0)
    for _ in range(300):
        prompt, output = (rng.choices(range(len(BYTE_LEVEL) + 3), k=rng.randint(1, 20)) for _ in range(2))
        detokenizer = Detokenizer(BYTE_LEVEL, prompt, SamplingParams(skip_special_tokens=skip))
        for token_id in output:
            detokenizer.push(token_id)
        detokenizer.finish()
        assert detokenizer.text == BYTE_LEVEL.decode(output, skip_special_tokens=skip)


def test_a_stray_byte_after_a_fallback_character_spoils_only_itself():
    tokenizer = sentencepiece_style_tokenizer()
    output = [*tokenizer.encode("é"), tokenizer.convert_tokens_to_ids("<0xFF>"), *tokenizer.encode(" a a")]
    assert feed(output, "a", tokenizer)[0] == "é\ufffd a a"


def test_finish_flushes_an_unfinished_character():
    assert feed(BYTE_LEVEL.encode("ok🦙")[:-1])[0] == "ok\ufffd"


@pytest.mark.parametrize(
    ("output", "stop", "matched", "pushes", "before"),
    [
        ("ab STOP cd STOP", ["STOP"], "STOP", 7, "ab "),
        ("x the y", ["th"], "th", 2, "x "),
        ("x the y", ["he", "x t"], "x t", 2, ""),
        ("x the y", ["the", "th"], "th", 2, "x "),
        ("a🦙b🦙", ["🦙"], "🦙", 5, "a"),
    ],
    ids=["across-tokens", "inside-a-token", "earliest", "shortest", "across-bytes"],
)
@pytest.mark.parametrize("include", [False, True])
def test_a_stop_string_cuts_the_text_at_once(output, stop, matched, pushes, before, include):
    text, matches = feed(output, stop=stop, include_stop_str_in_output=include)
    assert text == before + matched * include
    assert [(i + 1, match) for i, match in enumerate(matches) if match] == [(pushes, matched)]


def test_the_prompt_is_no_part_of_a_stop_string():
    assert feed("OP", prompt="STOP ST", stop="STOP") == ("OP", [None, None])
