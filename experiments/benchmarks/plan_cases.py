"""The CPU time and the advice of `testbed plan`: a 70B model, a load with shared prefixes, DeepSeek-R1, and traces.

python experiments/benchmarks/plan_cases.py [70b] [chat] [r1]
python experiments/benchmarks/plan_cases.py --data DATA_FOLDER [azure] [azure-fast] [mooncake] [mooncake-fast]
"""

import argparse
import json
from pathlib import Path

from experiments.harness import TESTBED, flags, measure, print_table
from testbed.studies.planning.report import extras, weights_text

LLAMA_70B = {"model": "Llama-3.3-70B-Instruct", "gpu": "h100"}
PLAIN_LOAD = {"request_rate": 40, "input_len": 1024, "output_len": 256}
# Each of 200 assistants has a long system prompt. No one replica can cache them all.
CHAT_LOAD = {"request_rate": 60, "input_len": 6300, "output_len": 150, "shared_prefix_len": 6000, "num_prefixes": 200}
CASES = {
    "70b": flags(**LLAMA_70B, **PLAIN_LOAD, slo="p99_ttft<1s,p99_itl<100ms"),
    "chat": flags(**LLAMA_70B, **CHAT_LOAD, slo="p90_ttft<1s,p90_tpot<50ms"),
    "r1": flags(
        model="deepseek-ai/DeepSeek-R1", gpu="h100,h200,b200,a100", **PLAIN_LOAD, slo="p99_ttft<2s,p99_tpot<50ms"
    ),
}
AZURE = "traces/AzureLLMInferenceTrace_conv.csv"
MOONCAKE = "traces/mooncake_conversation_trace.jsonl"
# Each has a file within the data folder, and a rate unless it keeps the trace's own.
TRACE_CASES = {
    "azure": (AZURE, {}),
    "azure-fast": (AZURE, {"request_rate": 20}),
    "mooncake": (MOONCAKE, {}),
    "mooncake-fast": (MOONCAKE, {"request_rate": 6}),
}
MAX_CPU_S = dict.fromkeys(TRACE_CASES, 60) | {"70b": 60, "chat": 60, "r1": 600}


def case_flags(case: str, data: Path) -> list[str]:
    if case in CASES:
        return CASES[case]
    trace, rate = TRACE_CASES[case]
    return flags(**LLAMA_70B, **rate, trace=(data / trace).absolute(), slo="p90_ttft<5s,p90_tpot<100ms")


def row(case: str, data: Path) -> list[object]:
    usage = measure(*TESTBED, "plan", "--json", *case_flags(case, data))
    # Progress lines come before it.
    plan = json.loads(usage.output.splitlines()[-1])
    advised = plan["fleets"][0]
    levers = ", ".join([weights_text(advised), *extras(advised, names_engine=False)])
    unaltered_gpus = plan["unaltered"]["gpus"] if plan["unaltered"] else "none"
    fleet = f"{plan['gpus']} x {plan['device']}"
    return [case, fleet, levers, unaltered_gpus, f"{usage.cpu_s:.0f}", MAX_CPU_S.get(case, "")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"some of {', '.join(CASES | TRACE_CASES)}")
    parser.add_argument("--data", type=Path, help="the folder that has traces/, for the cases with a trace")
    args = parser.parse_args()
    if not args.data and TRACE_CASES.keys() & args.cases:
        parser.error("a case with a trace needs --data")
    headers = ["Case", "Advice", "With", "GPUs with unaltered output", "CPU-s", "At most"]
    print_table(headers, (row(case, args.data) for case in args.cases))


if __name__ == "__main__":
    main()
