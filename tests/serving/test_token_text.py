"""Single tokens' text and bytes, under each kind of tokenizer."""

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from testbed.serving.detokenizer import Detokenizer
from testbed.serving.params import SamplingParams
from testbed.serving.token_text import AnswerTokenText, TokenBytes

SENTENCEPIECE = decoders.Sequence(
    [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
)


def tokenizer_of(entries, decoder):
    backend = Tokenizer(models.WordLevel({entry: index for index, entry in enumerate(["</s>", *entries])}, "</s>"))
    backend.decoder = decoder
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


def answer(tokenizer, prompt, token_ids):
    """Its text, and each position's candidates, which are all the tokens."""
    detokenizer = Detokenizer(tokenizer, prompt, SamplingParams(logprobs=0))
    for token_id in token_ids:
        detokenizer.push(token_id)
    texts = AnswerTokenText(TokenBytes(tokenizer))
    pairs = zip(token_ids, detokenizer.token_texts, strict=True)
    return detokenizer.text, [texts.advance(token_id, piece, range(len(tokenizer) + 1)) for token_id, piece in pairs]


@pytest.mark.parametrize(
    ("entries", "decoder"),
    [(["▁b", "<0xE2>", "<0x98>", "<0x83>"], SENTENCEPIECE), (["Ġb", "â", "ĺ", "ĥ"], decoders.ByteLevel())],
)
def test_parts_of_a_character_keep_their_bytes_and_the_last_has_its_text(entries, decoder):
    token_ids = [1, 2, 3, 4, 1, 0]
    text, positions = answer(tokenizer_of(entries, decoder), [1], token_ids)
    sampled = [position[token_id] for position, token_id in zip(positions, token_ids, strict=True)]
    assert text == " b☃ b"
    assert [token.text for token in sampled] == [" b", "", "", "☃", " b", "</s>"]
    assert [token.utf8 for token in sampled] == [b" b", b"\xe2", b"\x98", b"\x83", b" b", b"</s>"]
    assert [positions[0][2], positions[0][5]] == [("", b"\xe2"), ("", b"")]


@pytest.mark.parametrize(
    ("entries", "decoder"),
    [(["▁a", "b"], decoders.Metaspace()), (["▁a", "b"], SENTENCEPIECE), (["a", "##b"], decoders.WordPiece())],
)
def test_a_word_keeps_its_space_unless_it_begins_the_whole_text(entries, decoder):
    tokenizer = tokenizer_of(entries, decoder)
    text, (first, second) = answer(tokenizer, [1], [1, 2])
    assert (text, first[1], second[1], second[2]) == (" ab", (" a", b" a"), (" a", b" a"), ("b", b"b"))
    text, (first, second) = answer(tokenizer, [0], [1, 1])
    assert (text, first[1], second[1]) == ("a a", ("a", b"a"), (" a", b" a"))


def test_every_byte_of_a_byte_level_vocabulary_is_read():
    text = "".join(map(chr, [*range(0x800), 0x2603, 0x1F30A]))
    ((written, _),) = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(text)
    assert TokenBytes(tokenizer_of([written], decoders.ByteLevel())).text_of(1).utf8 == text.encode()
