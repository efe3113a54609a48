"""The batch sizes for which vLLM captures CUDA graphs. A smaller batch is padded to the next of them."""

_SIZES = (1, 2, 4, *range(8, 256, 8), *range(256, 513, 16))


def graph_sizes(enforce_eager: bool, budget: int, seqs: int) -> list[int]:
    return [] if enforce_eager else [size for size in _SIZES if size <= min(2 * seqs, budget)]
