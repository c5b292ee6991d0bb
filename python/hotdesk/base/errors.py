"""How trouble reaches the user: once, and without hotdesk's own stack frames."""

import contextlib
import traceback
from collections.abc import Callable

from hotdesk.base import origins, output, texts

_PLUMBING_STARTS = origins.OURS, "<frozen importlib", "uvloop/"
_PLUMBING_ENDS = "/importlib/__init__.py", "/contextlib.py", "/concurrent/futures/thread.py"

# Each hears of every reported error, on the thread that reports it.
listeners: list[Callable[[BaseException], None]] = []

# The first ones that this process gave, for `hotdesk deploy`, which does not see the server's log.
warnings: list[str] = []
_WARNINGS_MAX = 100
_WARNING_CHARACTERS_MAX = 2000


class HotdeskError(Exception):
    """The root of our exceptions."""


class UserError(HotdeskError):
    """Its message names the cause and the remedy, so it is shown with no traceback."""


class Unshareable(HotdeskError):
    """Raised by `construct_once`. Its message completes "its constructor ..."."""


def _log(level: str, message: str) -> None:
    """A full disk or a closed pipe must not keep a failed request from ending."""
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
    """Tells the listeners of a request's failure, and logs nothing."""
    for listener in listeners:
        listener(error)


def place_of(function: object) -> str:
    """`file:line: `, to begin a message with; empty if it is not written in Python."""
    code = getattr(function, "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}: " if code else ""


def text_of(error: BaseException, describe: Callable[[BaseException], str] = str) -> str:
    """Never raises. Describing an exception runs its own code; if that fails, this is its type."""
    try:
        return describe(error)
    except BaseException:
        return type(error).__name__


def explain(error: BaseException) -> str:
    """The message of a `UserError`, or else the user's own traceback."""
    return text_of(error, _explain)


def _explain(error: BaseException) -> str:
    if isinstance(error, UserError):
        return str(error)
    summary = traceback.TracebackException.from_exception(error)
    theirs = [frame for frame in summary.stack if not _is_plumbing(frame.filename)]
    # With no frame of theirs, the fault is ours and so is the traceback.
    if theirs or isinstance(error, SyntaxError):
        summary.stack = traceback.StackSummary.from_list(theirs)
    return "".join(summary.format()).rstrip()


def _is_plumbing(filename: str) -> bool:
    return filename.startswith(_PLUMBING_STARTS) or filename.endswith(_PLUMBING_ENDS)
