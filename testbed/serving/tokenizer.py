"""A model's tokenizer, or one that stands in for it."""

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
_SPACE = "\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}"
_PLAIN_CHAT = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def load_tokenizer(folder: Path) -> Any:
    """The tokenizer in a folder, or None if it has none. Raises `InputError`."""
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
    if (path := Path(name)).exists():
        return path if path.is_dir() else path.parent
    try:
        return download(name, ["config.json", "generation_config.json", *TOKENIZER_FILES])
    # The hub client raises the errors of whichever HTTP library it is built on.
    except Exception:
        return None


def find_tokenizer(name: str) -> Any:
    """That of a folder, a file in one, or a hub id. None if it cannot be had."""
    folder = find_folder(name)
    return load_tokenizer(folder) if folder else None


def stand_in_tokenizer(vocab_size: int) -> Any:
    """Bytes, and every run of a few small letters. It takes any text, and gives it back."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    shapes = ((_SPACE, 1), (_SPACE, 2), (_SPACE, 3), ("", 2), ("", 3), (_SPACE, 4))
    runs = (start + "".join(letters) for start, size in shapes for letters in product(ascii_lowercase, repeat=size))
    pieces = islice(chain(sorted(pre_tokenizers.ByteLevel.alphabet()), runs), max(256, vocab_size))
    # With equal scores, the split into the fewest pieces wins.
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], None, False))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=_PLAIN_CHAT)
