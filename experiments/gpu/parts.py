"""The parts of `make gpu-check`, in the order of their worth.

To add one, write a function in a file of this folder, and give it a line below. It takes a `Target`, prints Markdown
and raises if a result is wrong; `print_agreement` does both for a table of comparisons. A slow result fails nothing.
It must also run on a CPU, where it should take under a second: see `Target.is_rehearsal` and `Target.shrink`.
"""

from typing import NamedTuple


class Part(NamedTuple):
    name: str
    # As `module:function`.
    function: str
    # With no caches, so with the time to compile.
    limit_s: float = 200
    package: str = "experiments.gpu"


# These compare values and time nothing. They run side by side, so each should take under 6 GB of the GPU, and
# `Target.backend` is not for them. A part that takes long to compile goes first, or is split.
CORRECTNESS = [
    Part("graphs", "graphs:in_bfloat16"),
    Part("graphs_fp8", "graphs:in_fp8"),
    Part("graphs_4_bit", "graphs:in_4_bits"),
    Part("kernels", "kernels:against_reference"),
    Part("formats", "kernels:formats_against_reference"),
    Part("attention_libraries", "attention_libraries:against_reference"),
    Part("own_kernels", "own_kernels:against_reference"),
    Part("quantized_products", "quantized_products:against_reference"),
    Part("features", "features:of_requests"),
    Part("drafts", "features:of_drafts"),
    Part("quantized_models", "features:of_formats"),
    Part("families", "features:of_families"),
    Part("layouts", "layouts:against_one_process"),
    Part("waits", "waits:no_hidden_waits"),
]

# These have the GPU to themselves, one by one. They share a process, and so `Target.backend`.
TIMED = [
    # The five aims.
    Part("start_up", "steps:start_up"),
    Part("prefill_attention", "attention_speed:of_prompts", 60),
    Part("steps", "steps:beside_limits", 60),
    Part("fp8_prefill", "steps:fp8_prefill", 80),
    Part("4_bit_decode", "steps:four_bit_decode", 80),
    Part("vllm", "vllm_loads:beside_vllm", 150),
    # The sweep.
    Part("budgets", "budgets:beside_shipped_model", 110),
]

# These follow in the same process, as far as the time goes. To run out of it here does not fail the check.
AS_TIME_ALLOWS = [
    Part("graph_capture", "graph_capture:cost_and_gain", 40),
    Part("kv_transfer", "kv_transfer:between_processes", 60),
    Part("calibration", "budgets:beside_calibrated_model", 120),
    Part("host", "steps:host_time", 40),
    Part("decode_attention", "attention_speed:of_decodes", 40),
    Part("prefill_tiles", "own_kernels:prefill_by_tiles", 40),
    Part("product_speed", "quantized_products:beside_bfloat16", 90),
    Part("small_kernels", "kernel_speed:of_small_kernels", 20),
    Part("format_speed", "kernel_speed:of_formats", 60),
]
