"""What users are told when their code needs a part of Ray that we lack."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType, ModuleType
from typing import Any, NoReturn

from hotdesk.worker.errors import UserError, explain

INSTEAD_OF_HANDLES = "Use serve.get_deployment_handle()"

_ADAPTER = os.path.dirname(__file__) + os.sep


class Unsupported(UserError, ImportError):
    """An ImportError too, so that a library which only probes for Ray goes on without it."""


def caller() -> str:
    """`file:line` of the user's code that called into the adapter."""
    frame: FrameType = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_ADAPTER):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def refusal(feature: str, remedy: str) -> Unsupported:
    return Unsupported(f"{caller()}: {feature} is not supported yet. {remedy}")


def refuser(feature: str, remedy: str) -> Callable[..., NoReturn]:
    """A function that can be imported, so that only code which really uses it fails."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise refusal(feature, remedy)

    return refuse


@contextmanager
def explained() -> Iterator[None]:
    """Python's "No module named 'ray.data'" would puzzle a user who has Ray installed."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        if isinstance(error, ImportError):
            module = error.name or ""
        else:
            module = error.obj.__name__ if isinstance(error.obj, ModuleType) else ""
        if module.partition(".")[0] != "ray":
            raise
        raise UserError(
            f"{explain(error)}\nThat part of Ray is not supported: hotdesk brings its own `ray`, "
            "which has only what Serve deployments need. Do without it, or keep this app on Ray"
        ) from None
