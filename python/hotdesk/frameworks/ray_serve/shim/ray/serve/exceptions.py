"""The exceptions that apps name in their `except` clauses."""

from hotdesk.frameworks.ray_serve.api._context import RayServeException
from hotdesk.frameworks.ray_serve.api._errors import (
    BackPressureError,
    DeploymentUnavailableError,
    RequestCancelledError,
)
