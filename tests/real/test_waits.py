"""A step with drafts as a GPU runs it: the host waits once, and the answers are those of a plain engine."""

# The imported fixtures are named again as arguments.
# ruff: noqa: F811

from itertools import count

import pytest

from testbed import LLM, SamplingParams, StructuredOutputsParams
from testbed.policy.kv_cache.keys import TokenKeys
from testbed.policy.request import Request
from testbed.real.output_processor import RequestState
from testbed.real.runner import model_runner
from testbed.real.speculation import speculator, verification
from testbed.real.speculation.draft_model import DraftModel
from testbed.real.speculation.eagle import Eagle
from testbed.real.speculation.head_checkpoint import HeadCheckpoint
from testbed.real.speculation.medusa import Medusa
from testbed.real.speculation.ngram import Ngram
from testbed.real.structured.grammars import constraint_for
from testbed.real.worker.transfers import download
from tests.real.test_gpu_path import Watch, as_on_a_gpu, on_meta  # noqa: F401
from tests.real.test_llm import GREEDY, PROMPTS, TIGHT, generate
from tests.real.test_speculation import by_itself, configs, drafting  # noqa: F401
from tests.real.tiny import make_tiny_llama

pytestmark = pytest.mark.filterwarnings("ignore:The KV pool holds")

EVERY_OPTION = SamplingParams(
    temperature=0.7,
    top_k=5,
    top_p=0.9,
    min_p=0.1,
    seed=1,
    repetition_penalty=1.2,
    presence_penalty=1,
    frequency_penalty=1,
    logit_bias={4: 1},
    min_tokens=3,
    logprobs=2,
)
PROPOSERS = {
    "ngram": lambda model, folder: Ngram(2, 1, 2),
    "draft_model": lambda model, folder: DraftModel(model),
    "eagle": lambda model, folder: Eagle(model, HeadCheckpoint(str(folder), model, 0)),
    "medusa": lambda model, folder: Medusa(model, HeadCheckpoint(str(folder), model, 0), 2),
}


@pytest.fixture
def waits(monkeypatch):
    """The modules whose downloads were waited for. One that was queued before such a download is in already."""
    modules, numbers, arrived = [], count(1), [0]

    def noting(module):
        def start(*given):
            number, wait = next(numbers), download(*given)

            def noted_wait():
                if number > arrived[0]:
                    arrived[0] = number
                    modules.append(module)
                return wait()

            return noted_wait

        return start

    for module in (model_runner, speculator, verification):
        monkeypatch.setattr(module, "download", noting(module))
    return modules


@pytest.fixture(scope="module")
def plain(tiny):
    """The engines below borrow its grammar compiler, which takes seconds to start."""
    return LLM(tiny)


def running_ahead(llm, plain):
    llm._engine.runner.runs_ahead = True
    llm._grammars = plain._grammars
    return llm


@pytest.fixture(scope="module")
def one_layer(tmp_path_factory):
    return make_tiny_llama(tmp_path_factory.mktemp("one_layer"), num_hidden_layers=1)


@pytest.mark.parametrize(
    ("method", "has_grammar"), [("ngram", True), ("draft_model", False), ("eagle", False), ("medusa", True)]
)
def test_a_step_with_drafts_waits_once_under_every_option(one_layer, on_meta, waits, plain, method, has_grammar):
    config = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}
    engine = as_on_a_gpu(one_layer, on_meta, speculative_config=config)
    engine._speculator = speculator.Speculator(PROPOSERS[method](engine.model, one_layer), engine.config)
    for index, params in enumerate([GREEDY, EVERY_OPTION]):
        # On meta tensors every sample is token 1.
        tokens = [1] * 5
        state = RequestState(Request(index, 5, 4 + index, TokenKeys(tokens)), tokens, params)
        if has_grammar and index:
            grammar = plain._grammars.compile_params(StructuredOutputsParams(regex="[a-z]+")).result()
            state.constraint = constraint_for(grammar, state)
        engine.add(state, 0)
    with Watch() as watch:
        while engine.scheduler.has_work:
            waits.clear()
            plan = engine.step(0, lambda: 0).plan
            # A grammar needs the drafts on the host. They are fetched once the forward pass is queued.
            for_grammar = [speculator] if has_grammar and method == "medusa" else []
            assert waits == ([*for_grammar, verification] if plan.drafts else [model_runner])
    assert watch.violations == []
    assert engine.tally["accepted_tokens"] >= 2


@pytest.mark.parametrize("method", ["itself", "ngram", "medusa"])
def test_sampling_ahead_of_the_drafts_gives_a_plain_engines_answers(tiny, configs, plain, method):
    varied = [
        {"temperature": 0.5, "seed": 1, "n": 2},
        {"temperature": 0, "repetition_penalty": 1.3, "frequency_penalty": 0.4},
        {"temperature": 0.4, "seed": 2, "presence_penalty": -1, "frequency_penalty": 0.3, "logprobs": 2},
        {"temperature": 0, "stop": "a", "logit_bias": {2: 9}, "min_tokens": 6},
        {"temperature": 0, "structured_outputs": {"regex": "[a-m]{3}-[^-]{9}"}},
        {"top_k": 2, "seed": 5, "structured_outputs": {"regex": "([^0-9]{2}[0-9])+"}, "ignore_eos": True},
    ]
    prompts, params = [{"prompt_token_ids": ids} for ids in PROMPTS], [SamplingParams(**values) for values in varied]
    llm = by_itself(tiny, **TIGHT) if method == "itself" else drafting(tiny, configs[method], **TIGHT)
    ours, theirs = (
        [
            (answer.token_ids, answer.text, answer.finish_reason, [list(top) for top in answer.logprobs or ()])
            for output in each.generate(prompts, params)
            for answer in output.outputs
        ]
        for each in (running_ahead(llm, plain), plain)
    )
    assert ours == theirs
    assert llm._engine.tally["draft_tokens"] > llm._engine.tally["accepted_tokens"]


def test_drafts_that_stay_on_the_device_are_the_steps_inputs(tiny, plain):
    llm = running_ahead(by_itself(tiny, **TIGHT), plain)
    generate(llm, GREEDY)
    assert llm._engine.tally["accepted_tokens"] == llm._engine.tally["draft_tokens"] > 50


def test_a_grammars_dead_end_behind_an_accepted_draft_is_reported(tiny, configs, plain):
    llm = running_ahead(drafting(tiny, configs["ngram"]), plain)
    grammar = {"grammar": 'root ::= "a"{21} "a" dead\ndead ::= dead'}
    (answer,) = llm.generate("a" * 9, SamplingParams(max_tokens=50, structured_outputs=grammar))[0].outputs
    assert (answer.finish_reason, "none of the model's tokens" in answer.stop_reason) == ("error", True)
    # The 23rd token follows the first draft of the sixth step with drafts.
    assert (len(answer.token_ids), llm._engine.tally["accepted_tokens"]) == (23, 16)
