"""Several answers to one prompt. A fork hits the prompt's full blocks, and copies the one that it must write to."""

from collections.abc import Collection

from testbed.policy.core.output import SchedulerOutput
from testbed.policy.request import Request


def forked_tokens(fork: Request, cached: int, block_size: int, running: Collection[Request]) -> int:
    """All of the prompt but its last token, if the rest is in a block that earlier steps filled for the parent."""
    parent, tokens = fork.fork_of, fork.prompt_tokens - 1
    if parent is None or parent not in running or parent.preemptions or fork.preemptions:
        return 0
    holds_it = parent.computed >= tokens and parent.tables[0].first <= tokens // block_size
    return tokens if holds_it and cached < tokens < cached + block_size else 0


def copy_on_write(fork: Request, block_size: int, plan: SchedulerOutput) -> None:
    """For a fork that has just been admitted after `forked_tokens`."""
    assert fork.fork_of
    block = fork.computed // block_size
    plan.forks += ((fork.fork_of.tables[0].block_ids[block], fork.tables[0].block_ids[block]),)
