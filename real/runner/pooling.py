"""From the final state of a prompt's last token to its embedding."""

import numpy as np

from testbed.real.output_processor import RequestState

# Keeps a state of zeros from being divided by zero.
_MIN_NORM = 1e-12


def embedding_of(state: RequestState) -> np.ndarray:
    """Returns the embedding of a pooling request that has ended, in float32 and with a length of 1."""
    assert state.embedding is not None
    return state.embedding / max(float(np.linalg.norm(state.embedding)), _MIN_NORM)
