"""Writes the `/metrics` pages that vLLM would show before and after a simulated run."""

import numpy as np

GAPS_S = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 10)
TTFT_S = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
REQUEST_S = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120)
TOKENS = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000, 10000)


def write_pages(run, folder, model="meta-llama/Llama-3.1-8B", **cache_config):
    """Returns the settings that give `advise` the two pages. Each replica is an engine on them."""
    samples = {}
    pools = ""
    replicas = run.requests.replica.unique()
    # vLLM reports the sum of its engines' blocks, with the one that each keeps for itself.
    blocks = (run.summary["num_blocks"] + 1) * len(replicas)
    cache_config = {"block_size": run.info["engine"]["block_size"], "num_gpu_blocks": blocks, **cache_config}
    pool_labels = ",".join(f'{name}="{value}"' for name, value in cache_config.items())
    for replica in replicas:
        requests = run.requests[run.requests.replica == replica]
        samples |= _samples(requests, run.gaps, f'engine="{replica}",model_name="{model}"')
        pools += f'vllm:cache_config_info{{engine="{replica}",{pool_labels}}} 1\n'
    pages = [folder / "before.prom", folder / "after.prom"]
    for share, page in enumerate(pages):
        page.write_text(pools + "".join(f"vllm:{name} {share * value}\n" for name, value in samples.items()))
    return {"metrics": [str(page) for page in pages], "duration": f"{run.summary['duration']:.3f}s"}


def write_pages_of_sides(run, folder, prefill_ms, late_kv_ms=0):
    """As `write_pages`, for a disaggregated run without a front end, each of whose prompts took `prefill_ms`.

    Each side has its own clock, as behind a proxy that asks them in turn. A decode server's queue holds the transfer.
    """
    requests = run.requests
    prefilled_ns = requests.admitted_ns + prefill_ms * 1e6
    first_ms = (prefilled_ns - requests.sent_ns) / 1e6
    later_ms = late_kv_ms - first_ms
    prefill = requests.assign(
        output_tokens=1, first_token_ns=prefilled_ns, ttft_ms=first_ms, e2e_ms=first_ms, tpot_ms=0
    )
    decode = requests.assign(
        sent_ns=prefilled_ns - late_kv_ms * 1e6,
        admitted_ns=np.maximum(prefilled_ns, requests.first_token_ns - prefill_ms * 1e6),
        ttft_ms=requests.ttft_ms + later_ms,
        e2e_ms=requests.e2e_ms + later_ms,
    )
    pages = []
    for side, (served, gaps) in {"prefill": (prefill, run.gaps[:0]), "decode": (decode, run.gaps)}.items():
        count = run.config[f"{side}_replicas"]
        samples = {}
        for engine in range(count):
            samples |= _samples(served[engine::count], gaps, f'instance="{side}",engine="{engine}"')
        for share in (0, 1):
            pages.append(folder / f"{side}{share}.prom")
            pages[-1].write_text("".join(f"vllm:{name} {share * value}\n" for name, value in samples.items()))
    return {"metrics": [str(page) for page in pages], "duration": f"{run.summary['duration']:.3f}s"}


def _samples(requests, gaps, labels):
    # vLLM times a step's output, so the tokens of one step have no gaps between them.
    gaps = gaps[gaps.gap_ns > 0]
    histograms = {
        "request_prompt_tokens": (requests.input_tokens, TOKENS),
        "request_generation_tokens": (requests.output_tokens, TOKENS),
        "time_to_first_token_seconds": (requests.ttft_ms / 1e3, TTFT_S),
        "request_time_per_output_token_seconds": (requests.tpot_ms / 1e3, GAPS_S),
        # Gaps are not kept by replica, so each gets them all, which leaves their mean and their shares as they are.
        "inter_token_latency_seconds": (np.repeat(gaps.gap_ns, gaps["count"]) / 1e9, GAPS_S),
        "e2e_request_latency_seconds": (requests.e2e_ms / 1e3, REQUEST_S),
        "request_queue_time_seconds": ((requests.admitted_ns - requests.sent_ns) / 1e9, REQUEST_S),
        "request_prefill_time_seconds": ((requests.first_token_ns - requests.admitted_ns) / 1e9, REQUEST_S),
    }
    counters = {
        "request_success": len(requests),
        "num_preemptions": requests.preemptions.sum(),
        "prefix_cache_queries": requests.input_tokens.sum(),
        "prefix_cache_hits": requests.cached_tokens.sum(),
    }
    samples = {f"{name}_total{{{labels}}}": count for name, count in counters.items()}
    for name, (values, bounds) in histograms.items():
        samples |= {f'{name}_bucket{{{labels},le="{bound}"}}': (values <= bound).sum() for bound in bounds}
        samples[f'{name}_bucket{{{labels},le="+Inf"}}'] = samples[f"{name}_count{{{labels}}}"] = len(values)
        samples[f"{name}_sum{{{labels}}}"] = values.sum()
    return samples
