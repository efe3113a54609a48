"""The real engine: the shared scheduler driving a model on a CPU or GPU."""

from importlib.util import find_spec

from testbed.errors import MissingExtraError
from testbed.real.openmp import import_torch_with_short_spins

_missing = [name for name in ("torch", "transformers", "safetensors") if find_spec(name) is None]
if _missing:
    raise MissingExtraError(
        f"The real engine needs {', '.join(_missing)}. Install the `real` extra: pip install '.[real]' in the checkout."
    )

import_torch_with_short_spins()
