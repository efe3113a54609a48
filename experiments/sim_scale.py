"""How the simulator's time and memory grow from 100,000 requests to a million, below capacity and in overload.

python experiments/sim_scale.py
"""

from harness import TESTBED, flags, measure, print_table

STUDY = flags(max_num_batched_tokens=2048, max_num_seqs=256, input_len=1024, output_len=256)


def main() -> None:
    rows = []
    for name, rate in (("10 requests/s", 10), ("100 requests/s, overloaded", 100)):
        small, large = (
            measure(*TESTBED, "sim", *STUDY, *flags(request_rate=rate, num_prompts=count))
            for count in (100_000, 1_000_000)
        )
        growth = large.cpu_s / small.cpu_s
        rows.append([name, f"{small.cpu_s:.1f}", f"{large.cpu_s:.1f}", f"{growth:.1f}", f"{large.peak_mb:,.0f}"])
    print_table(["Load", "100,000, CPU-s", "1,000,000, CPU-s", "Ratio", "Peak MB at 1,000,000"], rows)


if __name__ == "__main__":
    main()
