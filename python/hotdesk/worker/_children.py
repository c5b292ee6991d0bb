"""Tracks the processes that requests start. They die with the replica, so a drain awaits them."""

import contextlib
import os
import subprocess
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from hotdesk.base import origins
from hotdesk.base.import_hooks import after_import, replacing
from hotdesk.worker import requests

_joined: "weakref.WeakSet[Any]" = weakref.WeakSet()  # Children of `multiprocessing`.
# `subprocess` keeps a running Popen alive even if the user's code does not.
_programs: "weakref.WeakSet[subprocess.Popen[Any]]" = weakref.WeakSet()


def watch() -> None:
    after_import("multiprocessing.process", _watch_multiprocessing)
    construct: Callable[..., None] = subprocess.Popen.__init__

    @replacing(subprocess.Popen, "__init__")
    def construct_tracked(child: Any, *args: Any, **kwargs: Any) -> None:
        construct(child, *args, **kwargs)
        # Track only the user's: a library's child is more likely a server than a job that ends.
        if requests.served() and origins.is_users(sys._getframe(1).f_code.co_filename):
            _programs.add(child)


def unjoined() -> Iterator[str]:
    """Describes the user's `multiprocessing` children that Python would join at exit."""
    for child in list(_joined):
        with contextlib.suppress(ValueError):  # The process object has been closed.
            if child.is_alive():
                yield f"the process {child.name}"


def wait_for_programs(report: Callable[[str], None]) -> None:
    """Waits for the `subprocess` children, which under another server would outlive its exit."""
    running = [child for child in list(_programs) if child.poll() is None]
    for child in running:
        for pipe in child.stdin, child.stdout, child.stderr:
            if pipe and not pipe.closed:  # `close` would wait for a thread that is reading it.
                with open(os.devnull, "r+b") as nothing:
                    os.dup2(nothing.fileno(), pipe.fileno())
    for child in running:
        report(f"a child process (pid {child.pid}) that a request started")
        child.wait()


def _watch_multiprocessing(module: Any) -> None:
    start = module.BaseProcess.start

    @replacing(module.BaseProcess, "start")
    def start_tracked(child: Any) -> None:
        code = getattr(getattr(child, "_target", None) or child.run, "__code__", None)
        start(child)
        if code and origins.is_users(code.co_filename) and requests.served() and not child.daemon:
            _joined.add(child)
