import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from testbed.policy.request import Request
from testbed.real.output_processor import RequestState
from testbed.real.runner.sampling import Sampler
from testbed.serving.params import SamplingParams

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
VOCAB_SIZE = 24
SETTINGS = [
    SamplingParams(),
    SamplingParams(temperature=0),
    SamplingParams(temperature=0.6),
    SamplingParams(temperature=2.5, top_k=-1),
    SamplingParams(top_k=1),
    SamplingParams(top_k=5),
    SamplingParams(top_k=1000),
    SamplingParams(top_p=0.7),
    SamplingParams(top_p=1e-9),
    SamplingParams(temperature=2.0, top_p=0.7),
    SamplingParams(temperature=1.5, top_k=8, top_p=0.8),
    SamplingParams(temperature=0.8, min_p=0.2),
    SamplingParams(min_p=0.1, top_p=0.8, logit_bias={0: 3, 1: -100}),
]


@pytest.fixture(autouse=True, params=["as it is", "without NumPy"])
def _either_branch(request, monkeypatch):
    """The sampler takes shortcuts on a CPU, which would leave a GPU's branches untested."""
    if request.param == "without NumPy":
        monkeypatch.setattr(torch.Tensor, "is_cpu", False)


def sampler_of(params, seed=0, history=(0,), prompt_tokens=1):
    """A function from logits to tokens, with a request in each row."""
    sampler, rows = Sampler(DEVICE, len(params), VOCAB_SIZE, ()), np.arange(len(params))[::-1]
    sampler.reset(seed)
    for row, request_params in zip(rows, params, strict=True):
        sampler.add_request(row, RequestState(Request(0, prompt_tokens, 1), list(history), request_params))
    lengths = np.full(len(rows), len(history))
    return lambda logits: torch.as_tensor(sampler.sample(logits.clone(), sampler.build_metadata(rows, lengths))[0])


def random_logits(num_rows, seed=0):
    return 1.5 * torch.randn(num_rows, VOCAB_SIZE, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def expected_probabilities(logits, params):
    if params.temperature == 0:
        return (logits == logits.max()).float()
    biased = logits + logits.new_tensor([dict(params.logit_bias).get(token, 0) for token in range(VOCAB_SIZE)])
    scores = MinPLogitsWarper(params.min_p)(None, TemperatureLogitsWarper(params.temperature)(None, biased[None]))
    if params.top_k > 0:
        scores = TopKLogitsWarper(params.top_k)(None, scores)
    return TopPLogitsWarper(params.top_p)(None, scores).softmax(dim=-1)[0]


def assert_drawn_from(token_ids, probabilities):
    """No token is impossible, and each count is within five standard deviations (Bernstein's bound)."""
    counts, means = token_ids.bincount(minlength=VOCAB_SIZE), probabilities * len(token_ids)
    assert counts[probabilities == 0].sum() == 0
    rare_token_allowance = 5**2 / 3
    assert ((counts - means).abs() <= 5 * (means * (1 - probabilities)).sqrt() + rare_token_allowance).all()


def test_each_row_of_a_mixed_batch_follows_transformers_distribution():
    num_draws = 5000
    logits, params = random_logits(len(SETTINGS)), SETTINGS * num_draws

    token_ids = sampler_of(params)(logits.repeat(num_draws, 1))

    for drawn, row, request_params in zip(token_ids.view(num_draws, -1).T, logits, SETTINGS, strict=True):
        assert_drawn_from(drawn, expected_probabilities(row, request_params))


def test_a_seeded_requests_stream_follows_the_distribution():
    logits, params = random_logits(1), SamplingParams(seed=3, top_k=6)
    sample = sampler_of([params])
    token_ids = torch.cat([sample(logits) for _ in range(2_000)])
    assert_drawn_from(token_ids, expected_probabilities(logits[0], params))


@pytest.mark.parametrize("settings", [{}, {"top_k": 6}, {"top_p": 0.9}])
def test_a_seeded_request_does_not_depend_on_its_batch(settings):
    def run(request_seed, engine_seed, others):
        sample = sampler_of([*others, SamplingParams(seed=request_seed, **settings)], engine_seed)
        steps = [torch.cat([random_logits(len(others), 99), random_logits(1, step)]) for step in range(40)]
        return [sample(logits)[-1].item() for logits in steps]

    alone = run(request_seed=0, engine_seed=0, others=[])
    assert run(request_seed=0, engine_seed=1, others=[*SETTINGS, SamplingParams(seed=0)]) == alone
    assert run(request_seed=1, engine_seed=0, others=[]) != alone


def test_the_samplers_seed_fixes_unseeded_requests():
    def run(seed):
        return sampler_of([SamplingParams()] * 50, seed)(random_logits(50)).tolist()

    assert run(0) == run(0) != run(1)


@pytest.mark.parametrize("temperature", [0, 1e-300, 1e-40, 1e-5])
def test_tiny_temperatures_pick_the_likeliest_token(temperature):
    logits = random_logits(30) * 1e35
    params = [SamplingParams(temperature=temperature, top_p=0.9)] * 30
    assert torch.equal(sampler_of(params)(logits), logits.argmax(dim=-1))


def test_a_huge_temperature_is_uniform_over_the_possible_tokens():
    logits = random_logits(1).repeat(2_000, 1)
    logits[:, :4] = -torch.inf
    token_ids = sampler_of([SamplingParams(temperature=1e300)] * 2_000)(logits)
    assert_drawn_from(token_ids, logits[0].isfinite() / (VOCAB_SIZE - 4))


def test_presence_and_frequency_count_the_output_and_not_the_prompt():
    penalties, logits = [(0.0, 0.0), (1.5, 0.0), (0.0, 0.4), (-0.5, 0.7)], random_logits(1).repeat(4, 1)
    first, second = logits[0].topk(2).indices.tolist()
    params = [SamplingParams(temperature=0, presence_penalty=a, frequency_penalty=b) for a, b in penalties]
    sample, outputs = sampler_of(params, history=[first, first, second], prompt_tokens=2), [[second] for _ in params]
    for _ in range(30):
        for token, output, (presence, frequency) in zip(sample(logits).tolist(), outputs, penalties, strict=True):
            scores = [
                logit - presence * (at in output) - frequency * output.count(at)
                for at, logit in enumerate(logits[0].tolist())
            ]
            assert token == np.argmax(scores)
            output.append(token)
