"""The exceptions that apps name in their `except` clauses."""

from hotdesk.frameworks.ray_serve.api._errors import (
    ActorDiedError,
    GetTimeoutError,
    RayActorError,
    RayError,
    RayTaskError,
    TaskCancelledError,
)


class ActorUnavailableError(RayActorError):
    pass


class RaySystemError(RayError):
    pass


class OutOfMemoryError(RayError):
    pass
