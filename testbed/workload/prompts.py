"""Token ids for a workload's prompts, equal where its prefix identities are."""

import hashlib

import numpy as np

from testbed.workload.workload import Column, Workload


def prompt_token_ids(
    workload: Workload, index: int, vocab_size: int, seed: int, text: Column | None = None
) -> list[int]:
    """Returns a request's prompt: random tokens, or passages from random places in the tokens of a `text`."""
    length = workload.input_tokens.item(index)
    unshared_segment = (length, ("request", index))
    token_ids: list[int] = []
    for end, identity in (*workload.prefix(index), unshared_segment):
        digest = hashlib.sha256(repr((seed, identity)).encode()).digest()
        rng = np.random.default_rng(int.from_bytes(digest))
        count = min(end, length) - len(token_ids)
        if text is None:
            token_ids += (rng.random(count) * vocab_size).astype(np.int64).tolist()
        else:
            start = rng.integers(len(text))
            token_ids += text.take(start + np.arange(count), mode="wrap").tolist()
    return token_ids
