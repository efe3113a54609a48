"""The limits that one scheduler works under, with nothing left to default."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineConfig:
    """Names and meanings are vLLM's, except that `num_blocks` counts only usable blocks."""

    max_num_batched_tokens: int
    max_num_seqs: int
    max_model_len: int
    num_blocks: int
    block_size: int = 16
    long_prefill_token_threshold: int = 0
    enable_prefix_caching: bool = True
    enable_chunked_prefill: bool = True
    async_scheduling: bool = True

    @property
    def max_plans_in_flight(self) -> int:
        return 2 if self.async_scheduling else 1
