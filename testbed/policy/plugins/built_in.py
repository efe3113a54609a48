"""The table of policy kinds. Loading, guards, spelling checks and `testbed policies` all follow from it.

To add a policy, write its file in its kind's folder, and name it in that folder's `kind.py`.
To add a kind, write such a folder, list its `KIND` here, and give it a setting of the same name in `config/groups/`.
"""

from collections.abc import Mapping
from typing import Any

from testbed.policy.chunking.kind import KIND as CHUNKING
from testbed.policy.eviction.kind import KIND as EVICTION
from testbed.policy.plugins.policy_kind import PolicyKind
from testbed.policy.preemption.kind import KIND as PREEMPTION
from testbed.policy.routers.kind import KIND as ROUTER
from testbed.policy.schedulers.kind import KIND as SCHEDULER

KINDS: Mapping[str, PolicyKind] = {kind.name: kind for kind in (SCHEDULER, PREEMPTION, CHUNKING, EVICTION, ROUTER)}
# The built-in policies, by kind and then by name.
BUILT_IN: Mapping[str, Mapping[str, type[Any]]] = {name: kind.built_in for name, kind in KINDS.items()}
