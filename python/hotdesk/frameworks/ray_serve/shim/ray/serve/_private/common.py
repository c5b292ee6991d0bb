"""Private in Ray, but tests import these all the same."""

from hotdesk.frameworks.ray_serve._context import DeploymentID, ReplicaID
from hotdesk.frameworks.ray_serve._status import (
    ApplicationStatus,
    DeploymentStatus,
    DeploymentStatusTrigger,
    ReplicaState,
)

__all__ = [
    "ApplicationStatus",
    "DeploymentID",
    "DeploymentStatus",
    "DeploymentStatusTrigger",
    "ReplicaID",
    "ReplicaState",
]
