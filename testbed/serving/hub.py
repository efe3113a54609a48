"""Fetches some of the files of a repository on the Hugging Face hub."""

from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

_LISTING_TIMEOUT_S = 10


def download(repo_id: str, patterns: Sequence[str], **options: Any) -> Path:
    """Fetches the matching files and returns their folder, which is the cached one if the hub is out of reach.

    Some mirrors do not serve a repository's tree. The client then fails, or returns a folder with only
    the files that it had before, so the others are fetched by name. Raises what the hub's client does.
    """
    import huggingface_hub as hub
    from huggingface_hub.errors import LocalEntryNotFoundError

    folder: Path | LocalEntryNotFoundError
    try:
        folder = Path(hub.snapshot_download(repo_id, allow_patterns=list(patterns), **options))
    except LocalEntryNotFoundError as error:
        folder = error
    try:
        listing = hub.model_info(repo_id, timeout=_LISTING_TIMEOUT_S)
        listed = [file.rfilename for file in listing.siblings or ()]
    # It raises the errors of whichever HTTP library it is built on.
    except Exception:
        listed = []
    names = [name for name in listed if any(fnmatch(name, pattern) for pattern in patterns)]
    is_complete = isinstance(folder, Path) and all((folder / name).exists() for name in names)
    if not is_complete:
        for name in names:
            path = Path(hub.hf_hub_download(repo_id, name, revision=listing.sha))
            folder = path.parents[name.count("/")]
    if not isinstance(folder, Path):
        raise folder
    return folder
