"""The peer of `step_overhead.py`, in vLLM's environment. It times the scheduler alone, and no preparing of inputs.

Each line of JSON on standard input has the requests, how many run at once, the steps, and a stand-in's pause.
With null for that, the model runs. It gets each step's µs.
"""

import json
import sys

from probes import pause, stream_for_answers, timed

if __name__ == "__main__":
    answers = stream_for_answers()
    from vllm import LLM, SamplingParams
    from vllm.v1.outputs import ModelRunnerOutput

    settings = {"load_format": "dummy", "enforce_eager": True, "distributed_executor_backend": "uni"}
    engine = LLM(sys.argv[1], max_num_seqs=256, max_num_batched_tokens=4096, max_model_len=2048, **settings).llm_engine
    scheduler = engine.engine_core.engine_core.scheduler
    spent_ns = [0]

    def stand_in(pause_s: float) -> None:
        plan = scheduler.schedule()
        pause(pause_s)
        places = {name: place for place, name in enumerate(plan.num_scheduled_tokens)}
        scheduler.update_from_output(
            plan, ModelRunnerOutput(list(places), places, [[100 + n] for n in places.values()])
        )

    scheduler.schedule = timed(scheduler.schedule, spent_ns)
    scheduler.update_from_output = timed(scheduler.update_from_output, spent_ns)
    for turn, line in enumerate(sys.stdin):
        (requests, at_once, steps, pause_s) = json.loads(line)
        names = []
        computes = pause_s is None
        for _ in range(steps):
            for prompt, length in requests[len(names) :][: at_once - len(scheduler.requests)]:
                params = SamplingParams(temperature=0, max_tokens=length, ignore_eos=computes, detokenize=False)
                names.append(engine.add_request(f"{turn}-{len(names)}", {"prompt_token_ids": prompt}, params))
            spent_ns.append(0)
            if computes:
                engine.step()
            else:
                stand_in(pause_s)
        # Under async scheduling, two places are empty with turnover. Nobody is replaced in the first steps.
        assert len(scheduler.running) >= at_once - 2 * (len(requests) > at_once)
        assert len(names) >= len(requests) - 4
        print(json.dumps([step_ns / 1e3 for step_ns in spent_ns[-steps:]]), file=answers, flush=True)
        engine.abort_request(names, internal=True)
        while engine.engine_core.engine_core.batch_queue:
            engine.step()
