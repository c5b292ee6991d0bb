"""Private in Ray, but tests import these all the same."""

from hotdesk.frameworks.ray_serve.api._context import DeploymentID, ReplicaID
from hotdesk.frameworks.ray_serve.control._status import (
    ApplicationStatus,
    DeploymentStatus,
    DeploymentStatusTrigger,
    ReplicaState,
)
