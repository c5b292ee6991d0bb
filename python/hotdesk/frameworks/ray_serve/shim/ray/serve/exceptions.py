"""The exceptions that apps name in their `except` clauses."""

from hotdesk.frameworks.ray_serve._context import RayServeException

from ..exceptions import TaskCancelledError

__all__ = [
    "BackPressureError",
    "DeploymentUnavailableError",
    "RayServeException",
    "RequestCancelledError",
]


class BackPressureError(RayServeException):
    pass


class DeploymentUnavailableError(RayServeException):
    pass


class RequestCancelledError(RayServeException, TaskCancelledError):
    pass
