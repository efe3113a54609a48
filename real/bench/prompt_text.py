"""`--prompt-text`: the tokens that a workload's prompts are cut from."""

from pathlib import Path

import numpy as np

from testbed.config.encoding import NotTextError, decode_text
from testbed.errors import InputError
from testbed.serving.tokenizer import load_tokenizer
from testbed.workload.workload import Column

_MAX_MB = 10
# With fewer, requests would often start at one place and so share a prefix by chance.
_MIN_TOKENS = 1000


def read_prompt_text(path: str, model_folder: Path | None) -> Column:
    """Returns a text file's token ids under the model's tokenizer. Raises `InputError`."""
    try:
        return _tokenize_file(Path(path), model_folder)
    except NotTextError:
        raise InputError(f"--prompt-text {path}: it is not text in UTF-8. Save it as that.") from None
    except (OSError, InputError) as error:
        raise InputError(f"--prompt-text {path}: {getattr(error, 'strerror', None) or error}") from None


def _tokenize_file(path: Path, model_folder: Path | None) -> Column:
    tokenizer = load_tokenizer(model_folder) if model_folder else None
    if tokenizer is None:
        raise InputError("the model has no tokenizer to read it with.")
    max_bytes = _MAX_MB * 10**6
    with path.open("rb") as file:
        content = file.read(max_bytes + 1)
    if len(content) > max_bytes:
        raise InputError(f"it is over {_MAX_MB} MB. Take a part of it.")
    text = decode_text(content).replace("\r\n", "\n")
    token_ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    if len(token_ids) < _MIN_TOKENS:
        raise InputError(f"it has {len(token_ids)} tokens, and needs {_MIN_TOKENS:,} at least.")
    return np.array(token_ids, np.int64)
