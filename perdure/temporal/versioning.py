"""What changes when a worker uses Temporal's worker versioning."""

from dataclasses import replace
from typing import TYPE_CHECKING
from weakref import WeakSet

from temporalio.client import Client
from temporalio.common import VersioningBehavior
from temporalio.service import ServiceClient

if TYPE_CHECKING:  # slow to import, and a client does not need it
    from temporalio.worker import WorkerConfig

# By connection, which is what Temporal goes by, and which many clients may share.
_VERSIONED: WeakSet[ServiceClient] = WeakSet()


def configure(config: "WorkerConfig") -> None:
    """Complete a versioned worker's configuration in place."""
    deployment = config.get("deployment_config")
    if not (deployment and deployment.use_worker_versioning):
        return
    _VERSIONED.add(config["client"].service_client)
    if deployment.default_versioning_behavior == VersioningBehavior.UNSPECIFIED:
        # A reply may stay parked for years, and if pinned would need its old worker for as long.
        config["deployment_config"] = replace(
            deployment, default_versioning_behavior=VersioningBehavior.AUTO_UPGRADE
        )


def may_start_eagerly(temporal: Client) -> bool:
    """An eager start goes to a worker on the same connection, even one of an old version."""
    return temporal.service_client not in _VERSIONED
