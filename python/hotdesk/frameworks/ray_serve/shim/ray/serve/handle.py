"""Only for annotations: an app that would be given a handle is refused at start."""

from typing import Generic, TypeVar

Result = TypeVar("Result")


class DeploymentHandle(Generic[Result]):
    pass


class DeploymentResponse(Generic[Result]):
    pass


class DeploymentResponseGenerator(Generic[Result]):
    pass


RayServeHandle = RayServeSyncHandle = RayServeDeploymentHandle = DeploymentHandle
