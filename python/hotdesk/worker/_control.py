"""Control messages to and from the core; docs/internals.md lists them."""

import atexit
import errno
import json
import os
import sys
import threading
from typing import Any, NoReturn

from hotdesk.base import output, texts
from hotdesk.base.errors import UserError, explain
from hotdesk.worker import _children, _gpu_errors, _native, _open_files

_ERROR_CHARACTERS_MAX = 100_000


class _Thread(threading.local):
    socket_fd = _native.WIRE_FD  # Each consumer's thread has its own socket to the core.


thread = _Thread()


def send(op: str, **fields: Any) -> None:
    try:
        _native.send_control(thread.socket_fd, json.dumps({"op": op, **fields}, allow_nan=False))
    except ConnectionError:
        os._exit(1)
    except OSError as error:
        if error.errno != errno.EMSGSIZE:
            raise
        raise UserError(
            "the app's description is larger than 8 MiB. Have its constructors load what is "
            "large from files, in place of arguments or a user_config"
        ) from None


def receive() -> tuple[dict[str, Any], int]:
    """Returns the next message, and the descriptor that came with it or -1."""
    try:
        text, fd = _native.receive_control()
    except ConnectionError:
        os._exit(1)
    return json.loads(text), fd


def describe_error(error: BaseException) -> str:
    """Returns `explain(error)`, shortened to fit in a message."""
    text = texts.escaped(explain(error))
    if len(text) > _ERROR_CHARACTERS_MAX:
        half = _ERROR_CHARACTERS_MAX // 2
        return f"{text[:half]}\n[...]\n{text[-half:]}"
    return text


def fail(error: BaseException) -> NoReturn:
    output.flush()
    send(
        "failed", error=describe_error(error), out_of_gpu_memory=_gpu_errors.is_out_of_memory(error)
    )
    os._exit(1)


def exit_cleanly() -> NoReturn:
    """Exits as Python would, but joins nothing: the drain has already waited for work."""
    if multiprocessing := sys.modules.get("multiprocessing.process"):
        # That module's exit function ends daemons, but would wait for a pool's idle workers.
        for child in multiprocessing.active_children():
            child._config["daemon"] = True
    atexit._run_exitfuncs()
    output.flush()
    _open_files.flush()
    _children.wait_for_programs(lambda work: send("finishing", work=work))
    os._exit(0)
