"""What the front end and the core tell each other, as msgpack. Times are `time.monotonic_ns`, which they share."""

from typing import Any, Literal

from msgspec import Struct

from testbed.config.engine import EngineConfig
from testbed.errors import EngineError, InputError, PolicyError
from testbed.policy.request import NEVER, Limits, Request

CommandName = Literal["reset_prefix_cache", "sleep", "wake_up"]
# A token's id, its log-probability, and its rank.
Candidate = tuple[int, float, int]


class _Message(Struct, tag=True, array_like=True):
    pass


class RequestTraits(Struct, array_like=True):
    """What a workload says of a request, and no client can."""

    limits: Limits
    session: int
    predicted_tokens: int
    stop_length: int


class EngineCoreRequest(_Message):
    """A prompt to answer. `params` are the arguments of `SamplingParams`, less the stop strings and the shape."""

    id: int
    arrival_ns: int
    token_ids: list[int]
    params: dict[str, Any]
    cache_salt: str | None
    priority: int
    tenant: str
    adapter: str
    # From `grammar_text`. The order waits until that is compiled.
    grammar: str | None
    # Whether it is for an embedding.
    pools: bool
    traits: RequestTraits | None = None
    # For a prefill replica: another will want the prompt's KV. It is kept for a `Cancel`, unless it goes to a store.
    hands_over: bool = False
    # For that other: the first one's `kv_address`.
    kv_from: str | None = None

    def describe(self, request: Request) -> None:
        request.arrival_ns = self.arrival_ns
        request.tenant = self.tenant
        if traits := self.traits:
            request.limits, request.session = traits.limits, traits.session
            request.predicted_tokens = request.predicted_tokens if self.hands_over else traits.predicted_tokens
            request.stop_length = NEVER if self.hands_over else traits.stop_length


class Cancel(_Message):
    order: int
    # One answer that has had a token, or None for all.
    index: int | None


class Command(_Message):
    """It gets a `Reply`, and no other is sent before that."""

    name: CommandName


class NewRun(_Message):
    """Empties an idle engine, and starts its policies afresh. It gets a `Reply`."""

    seed: int
    limits: Limits
    # Whole lengths of requests whose KV memory is to be paged in before the clock starts.
    lengths: list[int]


class EngineCoreReady(_Message):
    config: EngineConfig
    gpu_memory_utilization: float
    vocab_size: int
    device: str
    # Where the model's tokenizer may be.
    folder: str | None
    reads_priority: bool
    warnings: list[str]
    kv_address: str | None = None
    # For a stored run.
    engine_info: dict[str, Any] = {}
    # For a user's router: the `LearnedSteps.weights` of a real engine's warm-up.
    step_weights: list[float] = []


class EngineCoreFailed(_Message):
    """The core's last word."""

    message: str
    cause: Literal["input", "policy", "engine"] = "engine"

    def error(self) -> Exception:
        kind = {"input": InputError, "policy": PolicyError}.get(self.cause)
        return kind(self.message) if kind else EngineError(f"The engine core has died: {self.message}")


class Refused(_Message):
    """An order's grammar cannot be compiled, or cannot be followed any further."""

    order: int
    message: str


class Reply(_Message):
    refusal: str | None
    # To a `NewRun`: that of the run before.
    tally: dict[str, int] = {}


class EngineCoreOutput(Struct, array_like=True, gc=False):
    """What one answer got from a step."""

    order: int
    index: int
    token_ids: list[int]
    # If they were asked for: at each position, the token and then the likeliest others.
    logprobs: list[list[Candidate]]
    finish_reason: str | None
    # The stop token that ended it, unless that was the end-of-sequence token.
    stop_token: int | None
    admitted_ns: int
    cached_tokens: int
    preemptions: int
    # In float32.
    embedding: bytes = b""


class EngineCoreOutputs(_Message):
    """After each step, and after any other change to the load."""

    pieces: list[EngineCoreOutput]
    time_ns: int
    step_tokens: int
    preempted: int
    running: int
    waiting: int
    kv_usage: float
    # Under speculation, what the step added to each of `draft_totals`.
    drafts: list[int] = []
    # How many orders it has passed to its scheduler, or dropped.
    orders: int = 0
    # Since a `NewRun`: when the step began, and the `step_figures` of its plan.
    step: list[int] = []
    # The prompt tokens that it has yet to compute.
    backlog: int = 0


def draft_totals(config: EngineConfig) -> list[str]:
    """Keys of an engine's tally: drafts, their tokens, those accepted, and those accepted at each position."""
    positions = [f"accepted_at_{at}" for at in range(config.draft_tokens)]
    return ["drafted_at_0", "draft_tokens", "accepted_tokens", *positions] if positions else []


ToCore = EngineCoreRequest | Cancel | Command | NewRun
FromCore = EngineCoreReady | EngineCoreFailed | Refused | Reply | EngineCoreOutputs
