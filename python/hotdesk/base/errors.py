"""Reports errors and warnings to the user: once, and without hotdesk's own stack frames."""

import contextlib
import traceback
from collections.abc import Callable

from hotdesk.base import origins, output, texts

_HIDDEN_PREFIXES = origins.OURS, "<frozen importlib", "uvloop/"
_HIDDEN_SUFFIXES = "/importlib/__init__.py", "/contextlib.py", "/concurrent/futures/thread.py"

# Callbacks that get every reported error, on the thread that reports it.
listeners: list[Callable[[BaseException], None]] = []

# This process's first warnings, for `hotdesk deploy`, which does not see the server's log.
warnings: list[str] = []
_WARNINGS_MAX = 100
_WARNING_CHARACTERS_MAX = 2000


class HotdeskError(Exception):
    """The root of our exceptions."""


class UserError(HotdeskError):
    """An error whose message names the cause and the remedy. It is shown with no traceback."""


class Unshareable(HotdeskError):
    """A constructor cannot run before the fork. The message completes "its constructor ..."."""


def _log(level: str, message: str) -> None:
    """Logs, and never raises: a full disk must not keep a failed request from ending."""
    with contextlib.suppress(Exception):
        output.log(level, message)


def note(message: str) -> None:
    _log("info", message)


def warn(message: str) -> None:
    _log("warning", message)
    if len(warnings) < _WARNINGS_MAX:
        warnings.append(texts.escaped(message[:_WARNING_CHARACTERS_MAX]))


def report(request_id: str, error: BaseException) -> None:
    _log("error", f"request {request_id} failed: {explain(error)}")
    notify_listeners(error)


def notify_listeners(error: BaseException) -> None:
    """Passes a request's failure to the listeners, and logs nothing."""
    for listener in listeners:
        listener(error)


def place_of(function: object) -> str:
    """Returns a function's `file:line: `, to begin a message; "" if it is not in Python."""
    code = getattr(function, "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}: " if code else ""


def text_of(error: BaseException, describe: Callable[[BaseException], str] = str) -> str:
    """Returns an error's text, or the name of its type if its `__str__` or `describe` raises."""
    try:
        return describe(error)
    except BaseException:
        return type(error).__name__


def explain(error: BaseException) -> str:
    """Returns the message of a `UserError`, or else the user's own traceback."""
    return text_of(error, _explain)


def _explain(error: BaseException) -> str:
    if isinstance(error, UserError):
        return str(error)
    summary = traceback.TracebackException.from_exception(error)
    users = [frame for frame in summary.stack if not frame.filename.startswith(_HIDDEN_PREFIXES)]
    users = [frame for frame in users if not frame.filename.endswith(_HIDDEN_SUFFIXES)]
    # If no frame is the user's, the bug is hotdesk's, so keep the whole traceback.
    if users or isinstance(error, SyntaxError):
        summary.stack = traceback.StackSummary.from_list(users)
    return "".join(summary.format()).rstrip()
