"""From the final state of a prompt's last token to its embedding."""

import numpy as np

from testbed.real.output_processor import RequestState

_SHORTEST = 1e-12


def embedding_of(generation: RequestState) -> np.ndarray:
    """In float32, with a length of 1. The generation pools, and has ended."""
    assert generation.embedding is not None
    return generation.embedding / max(float(np.linalg.norm(generation.embedding)), _SHORTEST)
