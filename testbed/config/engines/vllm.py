"""vLLM's defaults and memory rule by release, as its source gives them."""

from dataclasses import dataclass
from typing import Self

from testbed.config.engines.defaults import EngineDefaults
from testbed.config.settings import Settings
from testbed.config.units import GIB
from testbed.config.versions import NEWEST_VLLM, Version, parse_version

# Every attention back end needs a multiple of the first. The fastest for latent attention need one of the second.
BLOCK_SIZE_MULTIPLE = 16
LATENT_BLOCK_SIZE_MULTIPLE = 64
_GRAPH_SIZES = (1, 2, 4, *range(8, 256, 8), *range(256, 1024, 16), *range(1024, 8193, 256))


@dataclass(frozen=True)
class Vllm:
    version: Version = NEWEST_VLLM

    @classmethod
    def of(cls, settings: Settings) -> Self:
        return cls(parse_version(settings.engine_version))

    def measures_pool(self, settings: Settings) -> bool:
        """Says whether the KV pool takes what is free after warm-up, in place of an estimate made before it.

        A fixed number of blocks turns that off. So does NIXL on a host without an IMEX channel.
        """
        return self.version >= (0, 34) and not settings.num_blocks and not settings.prefill_replicas

    def defaults(self, settings: Settings) -> EngineDefaults:
        """Returns the defaults with which this release starts the deployment of `settings`."""
        if self.measures_pool(settings):
            utilization = 1.0
        elif self.version >= (0, 20):
            utilization = 0.92
        else:
            utilization = 0.9
        block_size = 64 if self.version >= (0, 34) else 16
        async_scheduling = self.version >= (0, 14) and self.allows_async_scheduling(settings)
        return EngineDefaults(block_size, utilization, async_scheduling)

    def allows_async_scheduling(self, settings: Settings) -> bool:
        return self.version >= ((0, 15) if settings.pipeline_parallel_size > 1 else (0, 10))

    def batch_limits(self, device_name: str, memory_bytes: float) -> tuple[int, int]:
        """Returns the default `max_num_batched_tokens` and `max_num_seqs` of the server on a GPU."""
        if memory_bytes >= 160 * GIB and self.version >= (0, 28):
            return 16_384, 1024
        if memory_bytes >= 70 * GIB and "a100" not in device_name.lower():
            return 8192, 1024
        return 2048, 256

    def graph_sizes(self, budget: int, seqs: int, is_sm100: bool = False) -> list[int]:
        """Returns the token counts that have a CUDA graph. A smaller batch is padded to the next of them.

        From 0.35 a B200-class GPU has one grid for prefills and another for decodes. This one stands for both.
        """
        if is_sm100 and self.version >= (0, 35):
            largest = min(8192, budget)
            return [size for size in _GRAPH_SIZES if size < largest] + [largest]
        largest = 1024 if is_sm100 and self.version >= (0, 28) else 512
        return [size for size in _GRAPH_SIZES if size <= min(largest, 2 * seqs, budget)]

    @property
    def has_multi_node_flags(self) -> bool:
        """Whether `--nnodes` exists. Before it, a replica spans nodes only through Ray."""
        return self.version >= (0, 12)

    @property
    def load_time_quantizations(self) -> dict[str, str]:
        """vLLM's `--quantization` for each of our formats that it can make from a 16-bit checkpoint."""
        if self.version >= (0, 20):
            return {"fp8": "fp8_per_tensor", "fp8_block": "fp8_per_block"}
        return {"fp8": "fp8"}
