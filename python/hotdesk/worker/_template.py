"""A template: imports the user's code once, and then forks replicas or becomes one."""

import dataclasses
import gc
import importlib
import os
import signal
import time
from typing import Any

from hotdesk.machine_file import overrides
from hotdesk.worker import _audit, _control, _event_loop, _native, _pools, _replica, _threads
from hotdesk.worker._fork_safety import ForkSafety
from hotdesk.worker.errors import WrongFramework


def run(order: dict[str, Any]) -> None:
    baseline = _audit.Baseline()
    safety = ForkSafety() if order["may_fork"] else None
    _threads.watch_anyio()
    _pools.watch()
    adapter = importlib.import_module(f"hotdesk.frameworks.{order['framework']}")
    try:
        with _event_loop.lent_to_imports():
            code = overrides.load(adapter.load, order["code"])
    except WrongFramework as wrong:
        _control.tell("misjudged", template=dataclasses.asdict(wrong.template))
        return

    app = dataclasses.asdict(code.describe()) if order["describe"] else None
    if safety:
        safety.prepare()
    # A collection writes to every object that it visits, which would unshare their pages.
    gc.freeze()
    obstacle = _audit.find_obstacle(baseline) if safety else None
    _control.tell("loaded", app=app, obstacle=obstacle, uses_cuda=_audit.uses_cuda())

    order, fd = _control.listen()
    is_copy = False
    while order["op"] == "fork":
        is_copy = _fork(fd)
        order, fd = _control.listen()
    if safety:
        safety.release(is_copy=is_copy)
    _replica.run(code, order, ring_fd=fd)


def _fork(wire_fd: int) -> bool:
    """Returns true in the copy. It forks twice, so that the keeper becomes the copy's parent."""
    _control.flush()
    # A handler that the user's import installed could reap our child before we do.
    on_child_exit = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        if middle := os.fork():
            os.close(wire_fd)
            os.waitpid(middle, 0)
            return False
    finally:
        signal.signal(signal.SIGCHLD, on_child_exit)

    os.dup2(wire_fd, _native.WIRE_FD, inheritable=False)
    os.close(wire_fd)
    middle = os.getpid()
    if os.fork():
        os._exit(0)
    os.setpgid(0, 0)
    while os.getppid() == middle:
        time.sleep(0.0005)
    _native.die_with_parent()
    _control.tell("hello", pid=os.getpid())
    return True
