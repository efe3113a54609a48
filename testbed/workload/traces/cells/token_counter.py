"""Counts the tokens in a trace's text."""

import re
import unicodedata
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from testbed.errors import InputError, MissingExtraError
from testbed.workload.traces.context import ReadContext
from testbed.workload.workload import Column

_CHARACTERS_PER_TOKEN = 4
_TEXTS_PER_BATCH = 1024
_TOKENIZER_FILE = "tokenizer.json"


class TokenCounter:
    """Counts with --tokenizer, or else by characters. It adds no special tokens, and no chat template."""

    def __init__(self, context: ReadContext) -> None:
        self._context = context

    def count(self, texts: Sequence[str]) -> Column:
        """Returns the tokens in each text. Raises `InputError` if --tokenizer cannot be used."""
        if self._tokenizer is None:
            characters = np.array([len(unicodedata.normalize("NFC", text)) for text in texts], dtype=np.int64)
            return -(-characters // _CHARACTERS_PER_TOKEN)
        counts: list[int] = []
        for start in range(0, len(texts), _TEXTS_PER_BATCH):
            # Scraped text has halves of surrogate pairs, which the tokenizer rejects.
            batch = [text.encode(errors="replace").decode() for text in texts[start : start + _TEXTS_PER_BATCH]]
            try:
                counts += map(len, self._tokenizer.encode_batch(batch, add_special_tokens=False))
            # The package raises nothing narrower.
            except Exception as error:
                name = self._context.settings.tokenizer
                raise InputError(f"--tokenizer {name} cannot split the trace's text ({error}). Try another.") from None
        return np.array(counts, dtype=np.int64)

    @cached_property
    def _tokenizer(self) -> Any:
        """Loaded at the first count, so that a trace with no text neither uses the flag nor warns."""
        if name := self._context.use("tokenizer"):
            return _load_tokenizer(name)
        self._context.warnings.append(
            f"The trace's text is counted as {_CHARACTERS_PER_TOKEN} characters a token. "
            "For exact lengths, name the model's tokenizer with --tokenizer."
        )
        return None


def _load_tokenizer(name: str) -> Any:
    try:
        from tokenizers import Tokenizer
    except ImportError as error:
        raise MissingExtraError("--tokenizer needs the tokenizers package. Run: pip install tokenizers") from error
    file = _find_tokenizer_file(name)
    try:
        tokenizer = Tokenizer.from_file(str(file))
    except Exception as error:
        cause = f"{file.name} is not a tokenizer ({error})"
        raise InputError(f"--tokenizer {name}: {cause}. Name a {_TOKENIZER_FILE}.") from None
    # A saved tokenizer may cut or pad every text to one length.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _find_tokenizer_file(name: str) -> Path:
    hint = f"Give a hub id, a folder with a {_TOKENIZER_FILE}, or that file."
    try:
        path = Path(name)
        file = path / _TOKENIZER_FILE if path.is_dir() else path
        if file.is_file():
            return file
        is_hub_id = not path.exists() and not name.endswith(".json") and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)
    except OSError as error:
        raise InputError(f"--tokenizer {name}: {error.strerror}. {hint}") from None
    if not is_hub_id:
        raise InputError(f"--tokenizer {name}: there is no file {file}. {hint}")
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, _TOKENIZER_FILE))
    # The hub client raises the errors of whichever HTTP library it is built on.
    except Exception as error:
        cause = f"it is no file or folder, and its {_TOKENIZER_FILE} could not be fetched from the hub"
        raise InputError(f"--tokenizer {name}: {cause} ({type(error).__name__}). {hint}") from None
