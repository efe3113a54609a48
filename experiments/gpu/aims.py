"""The engine's five aims, and how a measured ratio is judged. The parts measure them, and the report shows them."""

from typing import NamedTuple

# What the aims are set for.
GPU = "h100"
MODEL = "meta-llama/Llama-3.1-8B"


class Aim(NamedTuple):
    number: int
    label: str
    limit: float
    is_upper_limit: bool

    def describe(self) -> str:
        return f"{'≤' if self.is_upper_limit else '≥'} {self.limit:.2f}"

    def is_met(self, ratios: list[float]) -> bool:
        """Says whether the ratio of every case is within the limit."""
        if self.is_upper_limit:
            return all(ratio <= self.limit for ratio in ratios)
        return all(ratio >= self.limit for ratio in ratios)


AIMS = {
    "chosen_prefill": Aim(1, "Prefill attention over SDPA's speed: the chosen back end", 1.0, False),
    "our_prefill": Aim(1, "Prefill attention over SDPA's speed: our Triton kernel", 0.85, False),
    "lone_step": Aim(2, "A step of one request over the reading of the weights", 1.15, True),
    "prompt_step": Aim(3, "A step of 2,048 prompt tokens, as a share of the measured product rate", 0.8, False),
    "fp8_prefill": Aim(4, "FP8 prefill over bfloat16's speed", 1.4, False),
    "4_bit_decode": Aim(4, "4-bit decode of one request over bfloat16's speed", 2.0, False),
    "tpot": Aim(5, "Mean TPOT over vLLM's. vLLM's was measured over HTTP, and ours is not", 1.0, True),
    "ttft": Aim(5, "Mean TTFT over vLLM's. vLLM's was measured over HTTP, and ours is not", 1.0, True),
}
