"""Loads a model's tokenizer, or builds one that stands in for it."""

from collections.abc import Iterator
from itertools import chain, islice, product
from pathlib import Path
from string import ascii_lowercase
from typing import Any

from testbed.errors import InputError
from testbed.serving.hub import download

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
TOKENIZER_FILES = (
    *_VOCABULARIES,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.jinja",
)
# How a byte-level vocabulary writes a space.
_SPACE = "\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}"
_PLAIN_CHAT = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def load_tokenizer(folder: Path) -> Any:
    """Returns the tokenizer in a folder, or None if it has none. Raises `InputError`."""
    from transformers import AutoTokenizer

    if not any((folder / name).exists() for name in _VOCABULARIES):
        return None
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    # The tokenizers library raises nothing narrower.
    except Exception as error:
        raise InputError(f"The tokenizer in {folder} cannot be read: {error}") from error


def find_folder(name: str) -> Path | None:
    """Returns the folder of a path or a hub id, of which no weights are fetched. None if it cannot be had."""
    path = Path(name)
    if path.is_dir():
        return path
    if path.exists():
        return path.parent
    try:
        return download(name, ["config.json", "generation_config.json", *TOKENIZER_FILES])
    # The hub client raises the errors of whichever HTTP library it is built on.
    except Exception:
        return None


def find_tokenizer(name: str) -> Any:
    """Returns the tokenizer of a folder, a file in one, or a hub id. None if it cannot be had."""
    folder = find_folder(name)
    return load_tokenizer(folder) if folder else None


def stand_in_tokenizer(vocab_size: int) -> Any:
    """Builds a tokenizer of bytes and short runs of small letters. Any text survives encoding and decoding."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = islice(chain(alphabet, _letter_runs()), max(256, vocab_size))
    # With equal scores, the split into the fewest tokens wins.
    backend = Tokenizer(models.Unigram([(token, -1.0) for token in tokens], None, False))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=_PLAIN_CHAT)


def _letter_runs() -> Iterator[str]:
    for prefix, length in ((_SPACE, 1), (_SPACE, 2), (_SPACE, 3), ("", 2), ("", 3), (_SPACE, 4)):
        for letters in product(ascii_lowercase, repeat=length):
            yield prefix + "".join(letters)
