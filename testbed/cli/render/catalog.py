"""Prints the built-in GPUs and models."""

from testbed.cli.render.terminal import say, show_table
from testbed.cost.gpus import GPUS, SHORT_NAMES
from testbed.cost.prices import ASSUMED_USD_PER_HOUR
from testbed.models.catalog import catalog
from testbed.models.spec import find_model
from testbed.results.report.text import number


def show_catalog() -> None:
    rows = []
    for key, gpu in GPUS.items():
        name = min([key, *(short for short in SHORT_NAMES if SHORT_NAMES[short] == key)], key=len)
        rows.append(
            [
                name,
                gpu.name,
                f"{gpu.memory_gib:g}",
                number(gpu.bandwidth_gb_s),
                number(gpu.bf16_tflops),
                f"{ASSUMED_USD_PER_HOUR[key]:.2f}",
            ]
        )
    show_table(["--gpu", "Name", "GiB", "GB/s", "bf16 TFLOP/s", "Assumed $/hour"], rows, text_columns=2)
    models = map(find_model, catalog())
    show_table(["--model", "Layers", "Context"], [[m.name, str(m.num_layers), number(m.max_len)] for m in models])
    say("--model also takes a hub id, a folder or a config.json.")
