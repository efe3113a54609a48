"""From the names and parameters in the settings to policies that are ready to run."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from testbed.config.settings import Settings, json_value
from testbed.errors import InputError, PolicyError, choices_hint
from testbed.policy.chunking.base import ChunkingPolicy
from testbed.policy.chunking.budget import BudgetChunking
from testbed.policy.context import PolicyContext
from testbed.policy.eviction.base import EvictionPolicy
from testbed.policy.eviction.lru import LeastRecentlyUsed
from testbed.policy.plugins import loading
from testbed.policy.plugins.built_in import BUILT_IN, PROTOCOLS
from testbed.policy.plugins.guard import Guard
from testbed.policy.plugins.parameters import REQUIRED, Parameter, parameters_of
from testbed.policy.plugins.spelling import find_mistake
from testbed.policy.preemption.base import PreemptionPolicy
from testbed.policy.preemption.latest import Latest
from testbed.policy.schedulers.base import SchedulerPolicy
from testbed.policy.schedulers.fcfs import FirstComeFirstServed


@dataclass(frozen=True, slots=True)
class Policies:
    """The policies of one scheduler, vLLM's by default. They have state, so replicas do not share them."""

    scheduler: SchedulerPolicy = field(default_factory=FirstComeFirstServed)
    preemption: PreemptionPolicy = field(default_factory=Latest)
    chunking: ChunkingPolicy = field(default_factory=BudgetChunking)
    eviction: EvictionPolicy = field(default_factory=LeastRecentlyUsed)

    def __iter__(self) -> Iterator[object]:
        return iter((self.scheduler, self.preemption, self.chunking, self.eviction))


@dataclass(frozen=True)
class PolicySpec:
    """A policy's class, and the values given for its parameters."""

    kind: str
    name: str
    policy: type[Any]
    # Of a user's policy, if Python can find it.
    source: str | None = None
    values: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def named(cls, kind: str, name: str | type[Any]) -> "PolicySpec":
        """Raises `InputError` if there is no such policy, or it is not of that kind."""
        if isinstance(name, type):
            choice = cls(kind, json_value(name), name, loading.source_of(name))
        elif name in BUILT_IN[kind]:
            return cls(kind, name, BUILT_IN[kind][name])
        elif target := (name if ":" in name else loading.installed(kind).get(name)):
            choice = cls(kind, name, *loading.load_class(kind, target))
        else:
            hint = choices_hint(name, [*BUILT_IN[kind], *loading.installed(kind)])
            raise InputError(f"--{kind}: there is no policy called {name!r}. {hint} Or write FILE.py:Class.")
        lacking = {*getattr(choice.policy, "__abstractmethods__", ())}
        lacking |= {method for method in PROTOCOLS[kind].__abstractmethods__ if not hasattr(choice.policy, method)}
        if mistake := find_mistake(kind, choice.policy):
            raise InputError(f"--{kind} {choice.name}: {mistake}")
        if lacking:
            raise InputError(
                f"--{kind} {choice.name}: to be a {kind} policy it needs {'(), '.join(sorted(lacking))}()."
            )
        if not choice.is_oracle and "stop_length" in loading.names_used(choice.policy):
            raise PolicyError(
                f"--{kind} {choice.name} reads stop_length, which no real server knows. "
                "Use predicted_tokens, or set `oracle = True`."
            )
        return choice

    @property
    def parameters(self) -> dict[str, Parameter]:
        return {name: own for name, own in parameters_of(self.policy).items() if name != "context"}

    @property
    def is_oracle(self) -> bool:
        return bool(getattr(self.policy, "oracle", False))

    def trait(self, name: str) -> Any:
        """A class attribute, or the protocol's default for it."""
        return getattr(self.policy, name, getattr(PROTOCOLS[self.kind], name, None))

    def given(self, values: Mapping[str, Any]) -> "PolicySpec":
        """Raises `InputError` for a parameter that it lacks, needs, or cannot take such a value for."""
        parameters, parsed = self.parameters, {}
        for name, value in values.items():
            flag = f"--policy-param {self.kind}.{name}"
            if name not in parameters:
                hint = choices_hint(name, parameters) if parameters else "It has none."
                raise InputError(f"{flag}: --{self.kind} {self.name} has no such parameter. {hint}")
            try:
                parsed[name] = parameters[name].parse(value)
            except ValueError as error:
                raise InputError(f"{flag}={str(value)[:40]}: {error}.") from None
        for name, parameter in parameters.items():
            if parameter.default is REQUIRED and name not in parsed:
                raise InputError(f"--{self.kind} {self.name} needs --policy-param {self.kind}.{name}=VALUE.")
        return replace(self, values=parsed)

    def build(self, context: PolicyContext) -> Any:
        """A new policy. A user's comes behind a guard."""
        arguments = dict(self.values)
        if "context" in parameters_of(self.policy):
            arguments["context"] = context if self.is_oracle else replace(context, future=None)
        if self.name in BUILT_IN[self.kind]:
            return self.policy(**arguments)
        label = f"--{self.kind} {self.name}"
        try:
            return Guard(label, self.policy(**arguments), PROTOCOLS[self.kind])
        except (Exception, SystemExit) as error:
            raise PolicyError(f"{label}, before step 0: its constructor raised {loading.describe(error)}.") from error

    def as_json(self) -> dict[str, Any]:
        values = {name: self.values.get(name, own.default) for name, own in self.parameters.items()}
        return {"name": self.name, "parameters": json_value(values), "source": self.source}


class PolicySpecs(dict[str, PolicySpec]):
    """One of each kind."""

    @classmethod
    def named_in(cls, settings: Settings) -> "PolicySpecs":
        """With no values for their parameters yet. Raises `InputError`."""
        scheduler = PolicySpec.named("scheduler", settings.scheduler)
        others = {kind: getattr(settings, kind) for kind in PROTOCOLS if kind != "scheduler"}
        others["preemption"] = settings.preemption or scheduler.trait("default_preemption")
        return cls(scheduler=scheduler, **{kind: PolicySpec.named(kind, name) for kind, name in others.items()})

    @classmethod
    def of(cls, settings: Settings) -> "PolicySpecs":
        """Raises `InputError`."""
        values: dict[str, dict[str, Any]] = {kind: {} for kind in PROTOCOLS}
        for key, value in (settings.policy_param or {}).items():
            kind, _, name = key.partition(".")
            if kind not in values or not name:
                raise InputError(f"--policy-param {key}: write KIND.NAME=VALUE, with a kind of {', '.join(values)}.")
            values[kind][name] = value
        return cls({kind: choice.given(values[kind]) for kind, choice in cls.named_in(settings).items()})

    @classmethod
    def without_oracles(cls, settings: Settings) -> "PolicySpecs":
        """For an engine on the wall clock. Raises `InputError`."""
        choices = cls.of(settings)
        for kind, choice in choices.items():
            if choice.is_oracle:
                raise InputError(
                    f"--{kind} {choice.name} is an oracle: it reads the future, so only `testbed sim` runs it."
                )
        return choices

    @property
    def are_built_in(self) -> bool:
        return all(own.name in BUILT_IN[kind] for kind, own in self.items())

    @property
    def read_priority(self) -> bool:
        """A user's policy may."""
        return not self.are_built_in or any(own.trait("reads") == "priority" for own in self.values())

    def takes(self, key: str) -> bool:
        """Whether `KIND.NAME` is a parameter of the chosen policy of that kind."""
        kind, _, name = key.partition(".")
        return kind in self and name in self[kind].parameters

    @property
    def chunk_by_default(self) -> bool:
        return bool(self["scheduler"].trait("default_chunked_prefill"))

    def for_engine(self, context: PolicyContext) -> Policies:
        return Policies(*(self[kind].build(context) for kind in ("scheduler", "preemption", "chunking", "eviction")))
