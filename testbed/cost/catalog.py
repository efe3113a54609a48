"""Finds a model's `config.json`: on disk, in the built-in catalog, or on the Hugging Face hub."""

import difflib
import json
import re
from functools import cache
from pathlib import Path
from typing import Any

from testbed.config.files import read_text
from testbed.errors import InputError


@cache
def catalog() -> dict[str, dict[str, Any]]:
    """The sizes of common models, under their hub ids."""
    return dict(json.loads((Path(__file__).parent / "data" / "models.json").read_bytes()))


def hub_id(model: str) -> str:
    """A catalog name as the hub spells it. Any other name stays as it is."""
    names = (name for name in catalog() if model.lower() in (name.lower(), name.lower().partition("/")[2]))
    return model if Path(model).expanduser().exists() else next(names, model)


def find_config(model: str) -> dict[str, Any]:
    """A catalog name may leave out the organisation. Raises `InputError` if nothing can be found."""
    path = Path(model).expanduser()
    if path.exists():
        return _read(path / "config.json" if path.is_dir() else path)
    if (name := hub_id(model)) in catalog():
        return catalog()[name]
    cause = "it is no file, folder or catalog name"
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", model) and not model.endswith(".json"):
        from huggingface_hub import hf_hub_download

        try:
            downloaded = hf_hub_download(model, "config.json")
        # The hub client raises the errors of whichever HTTP library it is built on.
        except Exception as error:
            cause += f", and its config.json could not be fetched from the hub ({type(error).__name__})"
        else:
            return _read(Path(downloaded))
    nearest = difflib.get_close_matches(model, catalog(), n=1, cutoff=0.5)
    hint = f"Did you mean {nearest[0]}? " if nearest else ""
    raise InputError(f"--model {model}: {cause}. {hint}`testbed catalog` lists the built-in models.")


def _read(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(read_text(path, "--model"))
    except json.JSONDecodeError as error:
        raise InputError(f"--model {path}, line {error.lineno}: not valid JSON: {error.msg}.") from error
    if not isinstance(config, dict):
        raise InputError(f"--model {path}: it should hold one JSON object, as a model's config.json does.")
    return config
