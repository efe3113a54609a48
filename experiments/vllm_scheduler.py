"""The peer of `step_overhead.py`, in vLLM's environment. It times the scheduler alone, and no preparing of inputs.

Each line of JSON on standard input has the prompts, the steps, and whether the model runs. It gets each step's µs.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

if __name__ == "__main__":
    # vLLM prints to standard output, which is kept for the answers.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    from vllm import LLM, SamplingParams
    from vllm.v1.outputs import ModelRunnerOutput

    settings = {"load_format": "dummy", "enforce_eager": True, "distributed_executor_backend": "uni"}
    engine = LLM(sys.argv[1], max_num_seqs=256, max_num_batched_tokens=4096, max_model_len=2048, **settings).llm_engine
    scheduler, spent_ns = engine.engine_core.engine_core.scheduler, [0]

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            began_ns = time.perf_counter_ns()
            result = function(*arguments)
            spent_ns[-1] += time.perf_counter_ns() - began_ns
            return result

        return call

    def stand_in() -> None:
        plan = scheduler.schedule()
        places = {name: place for place, name in enumerate(plan.num_scheduled_tokens)}
        scheduler.update_from_output(
            plan, ModelRunnerOutput(list(places), places, [[100 + n] for n in places.values()])
        )

    scheduler.schedule, scheduler.update_from_output = timed(scheduler.schedule), timed(scheduler.update_from_output)
    for turn, line in enumerate(sys.stdin):
        prompts, steps, computes = json.loads(line)
        params = SamplingParams(temperature=0, max_tokens=2 * steps, ignore_eos=computes, detokenize=False)
        names = [engine.add_request(f"{turn}-{n}", {"prompt_token_ids": own}, params) for n, own in enumerate(prompts)]
        for _ in range(steps):
            spent_ns.append(0)
            engine.step() if computes else stand_in()
        assert len(scheduler.running) == len(prompts)
        print(json.dumps([own / 1e3 for own in spent_ns[-steps:]]), file=answers, flush=True)
        engine.abort_request(names, internal=True)
        while engine.engine_core.engine_core.batch_queue:
            engine.step()
