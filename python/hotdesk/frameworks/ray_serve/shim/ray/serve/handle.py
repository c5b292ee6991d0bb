from hotdesk.frameworks.ray_serve.api._handles import (
    DeploymentHandle,
    DeploymentResponse,
    DeploymentResponseGenerator,
)
from hotdesk.frameworks.ray_serve.legacy._old_handles import RayServeHandle, RayServeSyncHandle

RayServeDeploymentHandle = RayServeHandle
