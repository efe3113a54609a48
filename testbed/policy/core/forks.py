"""Several answers to one prompt. A fork hits the prompt's full blocks, and copies the one that it must write to."""

from collections.abc import Collection

from testbed.policy.core.output import SchedulerOutput
from testbed.policy.request import Request


def forked_tokens(fork: Request, cached: int, block_size: int, running: Collection[Request]) -> int:
    """Returns how many tokens a fork can take over from its parent, or 0 if that adds nothing to its prefix hit.

    It is all of the prompt but the last token, if the rest is in a block that earlier steps filled for the parent.
    """
    parent = fork.fork_of
    if parent is None or parent not in running or parent.preemptions or fork.preemptions:
        return 0
    tokens = fork.prompt_tokens - 1
    parent_holds_block = parent.computed >= tokens and parent.tables[0].first <= tokens // block_size
    if parent_holds_block and cached < tokens < cached + block_size:
        return tokens
    return 0


def copy_on_write(fork: Request, block_size: int, plan: SchedulerOutput) -> None:
    """Has the plan copy the parent's partly filled block to a fork that was just admitted with `forked_tokens`."""
    assert fork.fork_of
    block = fork.computed // block_size
    plan.forks += ((fork.fork_of.tables[0].block_ids[block], fork.tables[0].block_ids[block]),)
