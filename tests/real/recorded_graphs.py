"""A stand-in for CUDA graphs. It records a function's operations once, and replays them on the recorded tensors.

So, as on a GPU, a Python value or a tensor that is made anew for each step stays as it was at the capture.
"""

from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves

from testbed.kernels import reference


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        return self.note(function, arguments, options or {})

    def note(self, function, arguments, options):
        result = function(*arguments, **options)
        if isinstance(result, bool | int | float):
            raise RuntimeError("operation not permitted when stream is capturing")
        self.calls.append((partial(function, *arguments, **options), tree_leaves(result)))
        return result

    def replay(self):
        for call, outputs in self.calls:
            for output, result in zip(outputs, tree_leaves(call()), strict=True):
                if output.data_ptr() != result.data_ptr():
                    output.copy_(result)


def record(works):
    """A `Capture`."""
    replays = []
    for work in works:
        with Recording() as recording:
            work()
        replays.append(recording.replay)
    return replays


def launch_as_kernels(monkeypatch):
    """Makes one launch of each reference operation that reads lengths, which a GPU's kernel reads on the device."""

    def launch(kernel, *arguments, **options):
        recording = _get_current_dispatch_mode()
        if not recording:
            return kernel(*arguments, **options)
        with _disable_current_modes(), torch.inference_mode():
            return recording.note(kernel, arguments, options)

    for name in ("rotate_and_store", "paged_attention", "grouped_linear"):
        monkeypatch.setattr(reference, name, partial(launch, getattr(reference, name)))
