"""What an exporter is told about a deployment."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from testbed.config.pools import Role
from testbed.config.settings import Settings
from testbed.cost.deployment import Deployment


class ResolvedPool(NamedTuple):
    """A pool of like replicas, with no limit left to default."""

    role: Role
    settings: Settings
    # The fields of its `EngineConfig`, as a stored run has them.
    limits: Mapping[str, Any]
    # None unless a GPU was simulated.
    deployment: Deployment | None
