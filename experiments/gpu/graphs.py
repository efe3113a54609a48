"""Compares CUDA graphs with eager steps."""

import torch

import testbed
from experiments.gpu.target import Target, WrongResultError


def against_eager(target: Target) -> None:
    """Compares graphs with eager steps. A bias fixes the tokens, so that rounding cannot change the inputs."""
    results = []
    for eager in (True, False):
        llm = testbed.LLM(
            **target.engine_flags,
            enforce_eager=eager,
            num_blocks=512,
            max_model_len=512,
            max_num_seqs=16,
            max_num_batched_tokens=128,
        )
        prompts = [{"prompt_token_ids": list(range(3 + index, 10 + 9 * index))} for index in range(11)]
        params = [
            testbed.SamplingParams(temperature=0, max_tokens=4 + n, logprobs=0, logit_bias={9 + n: 100})
            for n in range(11)
        ]
        answers = (output.outputs[0] for output in llm.generate(prompts, params))
        results.append(
            torch.tensor([entry.logprob for answer in answers for step in answer.logprobs for entry in step.values()])
        )
        del llm
    worst = (results[0] - results[1]).abs().max()
    print(
        f"Graphs and eager differ by at most {worst:.3g} in {len(results[0])} log-probabilities, "
        f"whose spread is {results[0].std():.3g}."
    )
    if not worst < results[0].std() / 5:
        raise WrongResultError
