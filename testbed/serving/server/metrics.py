"""`/metrics`, with the names, labels and buckets of vLLM's."""

from collections.abc import Iterable, Sequence
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from testbed.config.engine import EngineConfig
from testbed.config.units import NS_PER_S
from testbed.serving.server.api.output_collector import Choice
from testbed.serving.server.engine.messages import EngineCoreOutputs

_REQUEST_S = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680)
_LONG_S = (1, 2.5, 5, 7.5, 10, 20, 40, 80)
_GAP_S = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, *_LONG_S)
_TTFT_S = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, *_LONG_S, 160, 640, 2560)
_STEP_TOKENS = (1, *(1 << power for power in range(3, 15)))


class Metrics:
    def __init__(self, model_name: str, longest: int, memory_share: float) -> None:
        self._registry = registry = CollectorRegistry()
        self.model_name, self.memory_share = model_name, memory_share
        self.token_buckets = [size for power in range(9) for n in (1, 2, 5) if (size := n * 10**power) <= longest]
        self._families: dict[str, Any] = {}
        self._engines: dict[int, EngineMetrics] = {}
        self.of = self._engines.__getitem__
        ProcessCollector(registry=registry)
        why = {"model_name": model_name, "reason": "max_num_queued_reqs"}
        self.turned_away = Counter(
            "vllm:admission_rejections", "Requests that met a full queue.", why, registry=registry
        ).labels(**why)
        self._http = Counter("http_requests", "HTTP requests.", ["handler", "method", "status"], registry=registry)
        self._http_s = Histogram(
            "http_request_duration_seconds",
            "Their times.",
            ["handler", "method"],
            registry=registry,
            buckets=(0.1, 0.5, 1),
        )

    def page(self) -> bytes:
        return generate_latest(self._registry)

    def add_engine(self, number: int, config: EngineConfig) -> None:
        """One that restarts counts on."""
        self._engines[number] = EngineMetrics(self, number, config)

    def observe_death(self, number: int) -> None:
        if engine := self._engines.get(number):
            engine.observe_load(EngineCoreOutputs([], 0, 0, 0, 0, 0, 0))

    def observe_http(self, handler: str, method: str, status: int, seconds: float) -> None:
        self._http.labels(handler, method, f"{status // 100}xx").inc()
        self._http_s.labels(handler, method).observe(seconds)

    def family(self, kind: Any, name: str, text: str, labels: Iterable[str], **options: Any) -> Any:
        if name not in self._families:
            self._families[name] = kind(f"vllm:{name}", text, list(labels), registry=self._registry, **options)
        return self._families[name]


class EngineMetrics:
    """Those that have an `engine` label."""

    def __init__(self, page: Metrics, number: int, config: EngineConfig) -> None:
        self._family, self._config = page.family, config
        self._labels = {"engine": str(number), "model_name": page.model_name}
        one, tokens = self._one, page.token_buckets

        def histogram(name: str, text: str, buckets: Sequence[float]) -> Any:
            return one(Histogram, name, text, buckets=buckets)

        self._running = one(Gauge, "num_requests_running", "Requests that hold blocks.")
        self._waiting = one(Gauge, "num_requests_waiting", "Requests in the scheduler's queue.")
        self._kv_usage = one(Gauge, "kv_cache_usage_perc", "Share of the KV pool that requests hold, from 0 to 1.")
        self._queries = one(Counter, "prefix_cache_queries", "Prompt tokens looked up in the prefix cache.")
        self._hits = one(Counter, "prefix_cache_hits", "Prompt tokens found there.")
        self._cached = one(Counter, "prompt_tokens_cached", "Prompt tokens that were not computed.")
        self._preemptions = one(Counter, "num_preemptions", "Preemptions.")
        self._prompt_tokens = one(Counter, "prompt_tokens", "Tokens of the prompts that got a first token.")
        self._output_tokens = one(Counter, "generation_tokens", "Tokens generated.")
        self._step_tokens = histogram("iteration_tokens_total", "Tokens in a step.", _STEP_TOKENS)
        self._ttft = histogram("time_to_first_token_seconds", "From arrival to the first token.", _TTFT_S)
        self._gaps = histogram("inter_token_latency_seconds", "From one step's tokens to the next's.", _GAP_S)
        self._tpot = histogram("request_time_per_output_token_seconds", "An answer's mean gap.", _GAP_S)
        self._n = histogram("request_params_n", "Answers to a prompt.", (1, 2, 5, 10, 20))
        self._longest = histogram("request_max_num_generation_tokens", "The longest answer to a prompt.", tokens)
        self._at_the_end = [
            histogram("e2e_request_latency_seconds", "From arrival to the last token.", _REQUEST_S),
            histogram("request_queue_time_seconds", "From arrival to the first admission.", _REQUEST_S),
            histogram("request_inference_time_seconds", "From then to the last token.", _REQUEST_S),
            histogram("request_prefill_time_seconds", "From then to the first token.", _REQUEST_S),
            histogram("request_decode_time_seconds", "From the first token to the last.", _REQUEST_S),
            histogram("request_prompt_tokens", "Tokens in a prompt.", tokens),
            histogram("request_prefill_kv_computed_tokens", "Those of them that were computed.", tokens),
            histogram("request_generation_tokens", "Tokens in an answer.", tokens),
            histogram("request_params_max_tokens", "The limit on an answer.", tokens),
            histogram("request_num_preemptions", "Preemptions of an answer.", (1, 2, 3, 4, 5, 10, 20)),
        ]
        reasons, states = ("stop", "length", "abort", "error"), ("awake", "weights_offloaded", "discard_all")
        self.endings = self._each(Counter, "request_success", "Answers that ended.", "finished_reason", reasons)
        self._sleep = self._each(Gauge, "engine_sleep_state", "1 for the engine's state.", "sleep_state", states)
        self.set_asleep(False)
        self._drafts = self._draft_counters() if config.draft_tokens else []
        cache = {
            "engine": number,
            "block_size": config.block_size,
            # vLLM counts the block that it keeps for itself.
            "num_gpu_blocks": config.num_blocks + 1,
            "enable_prefix_caching": config.enable_prefix_caching,
            "gpu_memory_utilization": page.memory_share,
        }
        page.family(Gauge, "cache_config_info", "The KV pool.", cache).labels(**cache).set(1)

    def set_asleep(self, asleep: bool) -> None:
        self._sleep["awake"].set(not asleep)
        self._sleep["weights_offloaded"].set(asleep)

    def observe_load(self, report: EngineCoreOutputs) -> None:
        self._running.set(report.running)
        self._waiting.set(report.waiting)
        self._kv_usage.set(report.kv_usage)
        if report.step_tokens:
            self._step_tokens.observe(report.step_tokens)
            self._preemptions.inc(report.preempted)
        for counter, more in zip(self._drafts, report.drafts, strict=False):
            counter.inc(more)

    def observe_tokens(self, choice: Choice, new: int, previous_ns: int, first_answer: bool) -> None:
        """A prompt counts once, however many answers it has."""
        self._output_tokens.inc(new)
        if previous_ns:
            self._gaps.observe((choice.last_token_ns - previous_ns) / NS_PER_S)
            return
        self._ttft.observe((choice.first_token_ns - choice.call.arrival_ns) / NS_PER_S)
        if first_answer:
            self._prompt_tokens.inc(choice.prompt_tokens)
            self._queries.inc(choice.prompt_tokens * self._config.enable_prefix_caching)
            self._hits.inc(choice.cached_tokens)
            self._cached.inc(choice.cached_tokens)

    def observe_end(self, choice: Choice) -> None:
        call, params, prompt = choice.call, choice.call.question.params, choice.prompt_tokens
        came, admitted, first, last = call.arrival_ns, choice.admitted_ns, choice.first_token_ns, choice.last_token_ns
        spans_ns = last - came, admitted - came, last - admitted, first - admitted, last - first
        limit = min(params.max_tokens or self._config.max_model_len, self._config.max_model_len - prompt)
        counts = prompt, prompt - choice.cached_tokens, choice.tokens, limit, choice.preemptions
        for histogram, value in zip(self._at_the_end, (*(own / NS_PER_S for own in spans_ns), *counts), strict=True):
            histogram.observe(value)
        if choice.tokens > 1:
            self._tpot.observe((last - first) / NS_PER_S / (choice.tokens - 1))
        self.endings[str(choice.finish_reason)].inc()
        family = call.choices[choice.index - choice.index % params.n :][: params.n]
        if all(own.finish_reason for own in family):
            self._n.observe(params.n)
            self._longest.observe(max(own.tokens for own in family))

    def _draft_counters(self) -> list[Any]:
        """In the order of `draft_totals`."""
        name, positions = "spec_decode_num_accepted_tokens", list(map(str, range(self._config.draft_tokens)))
        return [
            self._one(Counter, "spec_decode_num_drafts", "Drafts that were verified, each of one or more tokens."),
            self._one(Counter, "spec_decode_num_draft_tokens", "Tokens in them."),
            self._one(Counter, name, "Those that were accepted."),
            *self._each(Counter, f"{name}_per_pos", "The same, by place in a draft.", "position", positions).values(),
        ]

    def _one(self, kind: Any, name: str, text: str, **options: Any) -> Any:
        return self._family(kind, name, text, self._labels, **options).labels(**self._labels)

    def _each(self, kind: Any, name: str, text: str, label: str, values: Sequence[str]) -> dict[str, Any]:
        metric = self._family(kind, name, text, [*self._labels, label])
        return {value: metric.labels(**self._labels, **{label: value}) for value in values}
