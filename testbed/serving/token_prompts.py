"""A workload's requests, with token ids for the real engine."""

import secrets

from testbed.config.engine import EngineConfig
from testbed.errors import InputError
from testbed.policy.kv_cache.keys import TokenKeys
from testbed.policy.request import Request
from testbed.serving.answers import adapter_salt
from testbed.workload.prompts import prompt_token_ids
from testbed.workload.workload import Column, Workload


class TokenPrompts:
    """Those of one run."""

    def __init__(
        self, workload: Workload, vocab_size: int, config: EngineConfig, seed: int, text: Column | None
    ) -> None:
        """Raises `InputError`."""
        if text is not None and len(text) < workload.input_tokens.max():
            raise InputError(f"--prompt-text has {len(text):,} tokens, fewer than a prompt. Give a longer text.")
        self._workload, self._longest, self._drawn = workload, config.max_model_len, (vocab_size, seed, text)
        # So that it hits nothing that an earlier run left in a shared tier.
        self.salt = secrets.token_hex(8)
        # The tokens of each turn that a later one follows, by the index of that later one.
        self._histories: dict[int, list[int]] = {}

    def request(self, index: int) -> tuple[Request, list[int]]:
        """Its answer is to be appended to the list, which is empty if the prompt is too long."""
        workload, token_ids = self._workload, list[int]()
        request = workload.request(
            index, TokenKeys(token_ids, adapter_salt(workload.adapter_of(index), self.salt)), Request
        )
        history = self._histories.pop(index, [])
        if workload.follows(index + 1):
            self._histories[index + 1] = token_ids
        if request.prompt_tokens < self._longest:
            token_ids += prompt_token_ids(workload, index, *self._drawn)
            # A turn repeats the answers that the model really gave, as far as the workload says that it does.
            shared = min(len(history), len(token_ids), workload.repeated_tokens(index))
            token_ids[:shared] = history[:shared]
        return request, token_ids
