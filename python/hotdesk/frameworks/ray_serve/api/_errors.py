"""Ray's exceptions, and which of them a failed call raises."""

import functools
import re
from typing import Any

from hotdesk.frameworks.ray_serve.api._context import RayServeException
from hotdesk.worker import requests
from hotdesk.worker.calls import CallError, Cancelled, Refused, RemoteError, serialization

_BACKPRESSURE = re.compile(r"num_queued_requests=(\d+), max_queued_requests=(\d+)")


class RayError(Exception):
    pass


class RayTaskError(RayError):
    """Wraps a callee's exception. Where Python allows, it also subclasses that exception's type."""

    cause: BaseException
    traceback_str: str

    def __str__(self) -> str:
        return vars(self).get("traceback_str") or super().__str__()

    def __getattr__(self, name: str) -> Any:
        if "cause" not in vars(self):
            raise AttributeError(name)
        return getattr(self.cause, name)

    def __reduce__(self) -> Any:
        if "cause" not in vars(self):
            return super().__reduce__()
        return _unpickle, (serialization.pack_exception(self.cause), self.traceback_str)

    def as_instanceof_cause(self) -> "RayTaskError":
        return self


class RayActorError(RayError):
    pass


class ActorDiedError(RayActorError):
    pass


class TaskCancelledError(RayError):
    pass


class GetTimeoutError(RayError, TimeoutError):
    pass


class BackPressureError(RayServeException):
    def __init__(self, num_queued_requests: int, max_queued_requests: int) -> None:
        super().__init__(num_queued_requests, max_queued_requests)
        self._counts = num_queued_requests, max_queued_requests

    @property
    def message(self) -> str:
        queued, limit = self._counts
        return (
            "Request dropped due to backpressure "
            f"(num_queued_requests={queued}, max_queued_requests={limit})."
        )

    def __str__(self) -> str:
        return self.message


class DeploymentUnavailableError(RayServeException):
    @property
    def message(self) -> str:
        return str(getattr(self, "cause", self))


class RequestCancelledError(RayServeException, TaskCancelledError, requests.CancellationError):
    pass


# If a handler does not catch one of these, its client gets a 503 with the message.
UNAVAILABLE = BackPressureError, DeploymentUnavailableError


def translate(error: CallError, request_id: str) -> Exception:
    if isinstance(error, Cancelled):
        return RequestCancelledError(f"Request {request_id}".rstrip() + " was cancelled.")
    if isinstance(error, RemoteError):
        return _task_error(error.original, error.traceback)
    assert isinstance(error, Refused)
    if error.status == 503 and (counts := _BACKPRESSURE.search(error.text)):
        return BackPressureError(*map(int, counts.groups()))
    kinds = {408: TimeoutError, 502: ActorDiedError, 503: DeploymentUnavailableError}
    return kinds.get(error.status, RayServeException)(error.text)


def _unpickle(packed_cause: list[bytes], traceback: str) -> RayTaskError:
    return _task_error(serialization.unpack_exception(packed_cause), traceback)


def _task_error(cause: BaseException | None, traceback: str) -> RayTaskError:
    if cause is None:
        cause = RayError(traceback)
    elif isinstance(cause, RayTaskError):  # The callee's own call had failed.
        cause = getattr(cause, "cause", cause)
    kind: Any = type(cause)
    try:
        error: RayTaskError = _new_without_init(_task_error_class(kind), cause)
    except Exception:  # The cause's class is final, or cannot be made without its constructor.
        error = RayTaskError()
    vars(error).update(vars(cause), cause=cause, traceback_str=traceback)
    return error


@functools.lru_cache(maxsize=256)
def _task_error_class(kind: type) -> type:
    return type(
        f"RayTaskError({kind.__name__})", (RayTaskError, kind), {"__module__": "ray.exceptions"}
    )


def _new_without_init(cls: Any, cause: Any) -> Any:
    """Makes an instance, and copies the fields that built-in exceptions keep outside `vars`."""
    if hasattr(cause, "exceptions") and hasattr(cause, "subgroup"):
        return cls.__new__(cls, cause.message, cause.exceptions)
    error = cls.__new__(cls)
    BaseException.__init__(error, cause)
    if isinstance(cause, OSError):
        error.errno, error.strerror, error.filename = cause.errno, cause.strerror, cause.filename
    return error
