"""The time of a step on GPUs: the operators' device time, and the host's work before and beside it."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import cache

from testbed.config.engine import EngineConfig
from testbed.cost.constants import Constants
from testbed.cost.deployment import Deployment
from testbed.cost.formats import ACTIVATION_BYTES
from testbed.cost.layers.operators import Attention, Operators, OperatorTime
from testbed.cost.step_cost import StepCost
from testbed.policy.core.output import DecodeSpan, SchedulerOutput
from testbed.policy.request import NEVER


class Roofline(StepCost):
    """The host prepares a step and then launches its kernels, while the device runs them.

    So a step takes the longer of the launches and the device time, after the preparation. Under async
    scheduling the preparation overlaps with the step before, and shows only if the host is the slower.
    """

    def __init__(self, deployment: Deployment, config: EngineConfig, constants: Constants) -> None:
        self._deployment = deployment
        self._constants = constants
        self._overlaps = config.async_scheduling
        self._operators = Operators(deployment, constants)
        self._attention = Attention(deployment, constants)
        self._graphs = deployment.graph_sizes(config.max_num_batched_tokens, config.max_num_seqs)
        # Few distinct batches come up, and each comes up often.
        self._dense_ns = cache(self._dense_ns)  # type: ignore[method-assign]
        self._sampling_ns = cache(self._sampling_ns)  # type: ignore[method-assign]
        self._overheads_ns = cache(self._overheads_ns)  # type: ignore[method-assign]

    def step_ns(self, plan: SchedulerOutput) -> int:
        device_ns, sampled = self._attention_ns(plan)
        device_ns += self._dense_ns(plan.tokens) + self._sampling_ns(sampled)
        before_ns, least_ns = self._overheads_ns(plan.decodes, len(plan.prefills), self._in_graph(plan.tokens))
        return before_ns + max(device_ns, least_ns)

    def decode_ramp(self, stretch: DecodeSpan) -> tuple[int, int, int]:
        _, decodes, context, short = stretch
        device_ns, growth_ns = self._attention.decode_ns(decodes, context, short)
        device_ns += self._dense_ns(decodes) + self._sampling_ns(decodes)
        before_ns, least_ns = self._overheads_ns(decodes, 0, self._in_graph(decodes))
        if device_ns >= least_ns:
            return before_ns + device_ns, growth_ns, NEVER
        return before_ns + least_ns, 0, (least_ns - device_ns) // growth_ns + 1 if growth_ns else NEVER

    def front_end_ns(self, prompt_tokens: int) -> int:
        return round(self._constants.front_end_ms * 1e6 + prompt_tokens * self._constants.front_end_token_us * 1e3)

    def stages_ns(self, plans: Sequence[SchedulerOutput], stages: int) -> list[int]:
        """Layers, and so time, are shared out as the stages hold them. The last also samples."""
        total_ns = self.step_ns(plans[0]) if self._deployment.lockstep == 1 else self._lockstep_ns(plans)
        if stages == 1:
            return [total_ns]
        layers_ns = total_ns - max(self._sampling_ns(self._attention_ns(plan)[1]) for plan in plans)
        shares_ns = [
            layers_ns * layers // self._deployment.model.layers for layers in self._deployment.stage_layers[:-1]
        ]
        return [*shares_ns, total_ns - sum(shares_ns)]

    def breakdown(self, plan: SchedulerOutput) -> list[OperatorTime]:
        """Where a step's time goes. Replicas in lockstep are taken to have the same plan."""
        attention_ns, sampled = self._attention_ns(plan)
        decode_ns = self._attention.decode_ns(plan.decodes, plan.decode_context, plan.short)[0] if plan.decodes else 0
        parts = [
            *self._dense_parts(plan.tokens, plan.tokens * self._deployment.lockstep),
            OperatorTime("prefill attention", attention_ns - decode_ns, "compute"),
            OperatorTime("decode attention", decode_ns, self._attention.decode_bound),
            *self._operators.sampling(sampled),
        ]
        device_ns = sum(part.time_ns for part in parts)
        host_ns, launch_ns = self._host_ns(plan.decodes, len(plan.prefills), self._in_graph(plan.tokens))
        parts.append(OperatorTime("waiting for launches", max(0, launch_ns - device_ns), "launches"))
        hidden_ns = max(0, device_ns - launch_ns) if self._overlaps else 0
        parts.append(OperatorTime("waiting for the scheduler", max(0, host_ns - hidden_ns), "host"))
        return [part for part in parts if part.time_ns]

    def _lockstep_ns(self, plans: Sequence[SchedulerOutput]) -> int:
        """Every layer ends in an exchange, so each part of it takes as long as on the slowest rank."""
        most_tokens = max(plan.tokens for plan in plans)
        attention_ns, sampled = map(max, zip(*map(self._attention_ns, plans), strict=True))
        device_ns = attention_ns + self._sampling_ns(sampled)
        device_ns += round(sum(part.time_ns for part in self._dense_parts(most_tokens, sum(p.tokens for p in plans))))
        overheads = (self._overheads_ns(p.decodes, len(p.prefills), self._in_graph(most_tokens)) for p in plans)
        return max(before_ns + max(device_ns, least_ns) for before_ns, least_ns in overheads)

    def _in_graph(self, tokens: int) -> bool:
        return bool(self._graphs) and tokens <= self._graphs[-1]

    def _attention_ns(self, plan: SchedulerOutput) -> tuple[int, int]:
        """Attention's time, and the number of positions that sample."""
        sampled = plan.decodes
        time_ns = self._attention.decode_ns(sampled, plan.decode_context, plan.short)[0] if sampled else 0
        if plan.prefills:
            time_ns += round(self._attention.prefill_ns(plan.prefills, sampled > 0))
            for chunk in plan.prefills:
                sampled += chunk.samples
        return time_ns, sampled + plan.drafts

    def _dense_parts(self, tokens: int, expert_tokens: int) -> list[OperatorTime]:
        deployment, operators = self._deployment, self._operators
        padded = self._graphs[bisect_left(self._graphs, tokens)] if self._in_graph(tokens) else tokens
        # Each GPU hands on its share of the hidden states and of the residual stream.
        handed_bytes = 2 * padded * deployment.model.hidden * ACTIVATION_BYTES / deployment.tp
        firsts = range(deployment.tp, deployment.tp * deployment.pp, deployment.tp)
        sends_ns = sum(operators.network.send_ns(first - deployment.tp, first, handed_bytes) for first in firsts)
        sends = OperatorTime("pipeline sends", sends_ns, "network")
        return [*operators.per_token(padded), *operators.experts(expert_tokens, tokens), sends]

    def _dense_ns(self, tokens: int) -> int:
        return round(sum(part.time_ns for part in self._dense_parts(tokens, tokens)))

    def _sampling_ns(self, sampled: int) -> int:
        return round(sum(part.time_ns for part in self._operators.sampling(sampled)))

    def _host_ns(self, decodes: int, prefills: int, in_graph: bool) -> tuple[float, float]:
        """Preparing a step, and launching it. Only a batch of decodes has its attention in the graph."""
        constants = self._constants
        if not in_graph:
            launch_us = self._operators.kernel_count * constants.launch_us
        else:
            launch_us = self._deployment.model.layers * constants.piece_launch_us if prefills else constants.launch_us
        host_us = constants.host_step_us + decodes * constants.host_request_us + prefills * constants.host_prompt_us
        return host_us * 1e3, launch_us * 1e3

    def _overheads_ns(self, decodes: int, prefills: int, in_graph: bool) -> tuple[int, int]:
        """The time before the device starts, and the least that the step takes after that."""
        host_ns, launch_ns = self._host_ns(decodes, prefills, in_graph)
        return (0, round(host_ns + launch_ns)) if self._overlaps else (round(host_ns), round(launch_ns))
