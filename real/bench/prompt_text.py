"""`--prompt-text`: the tokens that a workload's prompts are cut from."""

from pathlib import Path

import numpy as np

from testbed.config.files import decode
from testbed.errors import InputError
from testbed.serving.tokenizer import load_tokenizer
from testbed.workload.workload import Column

_MAX_MB = 10
# With fewer, requests would often start at one place and so share a prefix by chance.
_FEWEST_TOKENS = 1000


def read_prompt_text(path: str, model_folder: Path | None) -> Column:
    """Raises `InputError`."""
    try:
        if (tokenizer := load_tokenizer(model_folder) if model_folder else None) is None:
            raise InputError("the model has no tokenizer to read it with.")
        with Path(path).open("rb") as file:
            if len(content := file.read(_MAX_MB * 10**6 + 1)) > _MAX_MB * 10**6:
                raise InputError(f"it is over {_MAX_MB} MB. Take a part of it.")
        text = decode(content).replace("\r\n", "\n")
        tokens = tokenizer.encode(text, add_special_tokens=False, verbose=False)
        if len(tokens) < _FEWEST_TOKENS:
            raise InputError(f"it has {len(tokens)} tokens, and needs {_FEWEST_TOKENS:,} at least.")
    except UnicodeDecodeError:
        raise InputError(f"--prompt-text {path}: it is not text in UTF-8. Save it as that.") from None
    except (OSError, InputError) as error:
        raise InputError(f"--prompt-text {path}: {getattr(error, 'strerror', None) or error}") from None
    return np.array(tokens, np.int64)
