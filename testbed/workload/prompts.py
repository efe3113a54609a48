"""Random token ids for a workload's prompts, equal where its prefix identities are."""

import hashlib

import numpy as np

from testbed.workload.workload import Workload


def prompt_token_ids(workload: Workload, index: int, vocab_size: int, seed: int) -> list[int]:
    length = workload.input_tokens.item(index)
    token_ids: list[int] = []
    for end, identity in (*workload.prefix(index), (length, ("request", index))):
        digest = hashlib.sha256(repr((seed, identity)).encode()).digest()
        draws = np.random.default_rng(int.from_bytes(digest)).random(min(end, length) - len(token_ids))
        token_ids += (draws * vocab_size).astype(np.int64).tolist()
    return token_ids
