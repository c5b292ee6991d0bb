"""A template: imports libraries, stops before the user's first line, and forks.

The core orders each step, and may have a copy take the next while this process stays as it is:

    import      the libraries of a module that several apps come from
    load        those of one app
    learn       the libraries that a replica went on to import

These orders make a process go on, and run the user's import:

    describe    and say what the app is. The process may yet serve, or is told to `leave`
    construct   and the constructor too, for `share_weights`. The process is then a template again
    serve       and be a replica
"""

import atexit
import dataclasses
import gc
import json
import os
import signal
import time
from collections.abc import Callable, Sequence
from importlib.machinery import SourceFileLoader
from typing import Any

from hotdesk.base import errors, output
from hotdesk.base.errors import Unshareable
from hotdesk.config.machine_file import overrides
from hotdesk.environments import libraries, sources
from hotdesk.spec.adapter import Code, Replica, WrongFramework
from hotdesk.worker import _control, _heap, _native, _thread_counts, _thread_pools, event_loop
from hotdesk.worker.template import (
    _allocators,
    _audit,
    _preload_recorder,
    _preloading,
    boundary,
    host,
    temp_folder,
)
from hotdesk.worker.template._fork_safety import ForkSafety
from hotdesk.worker.template._preloading import Finding

Order = dict[str, Any]


def run(order: Order, import_adapter: Callable[[str], Any]) -> tuple[Code, Order, int] | None:
    """Returns a replica's code, launch message and ring descriptor, or None to exit."""
    template = _Template(import_adapter, order["framework"], may_fork=order["may_fork"])
    try:
        return template.run(order)
    except WrongFramework as wrong:
        _control.send("wrong_adapter", template=dataclasses.asdict(wrong.template))
        return None
    except BaseException:
        atexit._run_exitfuncs()  # An import that failed half way may have made things.
        raise


class _Template:
    def __init__(
        self, import_adapter: Callable[[str], Any], framework: str, *, may_fork: bool
    ) -> None:
        _allocators.grow_on_demand()
        self._baseline = _audit.Baseline()
        self._safety = ForkSafety() if may_fork else None
        self._finding: Finding | None = None  # Against the libraries that it has imported.
        self._app: dict[str, Any] = {}  # The adapter's code for it.
        self._order: Order = {}  # The last.
        self._fd = -1  # That came with it.
        self._has_gone_on = False
        self._target: str | None = None  # The module whose import it has stopped in.
        _thread_counts.watch_anyio()
        _thread_pools.watch()
        sources.watch()
        self._adapter = import_adapter(framework)

    def run(self, order: Order) -> tuple[Code, Order, int]:
        """Returns in a replica."""
        self._note(order)
        with event_loop.lent_to_imports(), boundary.watching(self._stop):
            if order["op"] == "import":
                self._import_for_several(overrides.strip(order["code"]))
            code = overrides.load(self._adapter.load, self._app)
        if not self._has_gone_on:  # The app has no code of the user's.
            self._stop(None, ())

        if self._order["op"] == "describe":
            self._describe(code)
            self._wait()
        if self._order["op"] == "construct":
            code = self._construct(code)
        self._take_seat()
        return code, self._order, self._fd

    def _import_for_several(self, code: dict[str, Any]) -> None:
        """Returns in a process that has been given one app."""
        try:
            self._adapter.import_module(code)
        except ModuleNotFoundError as error:
            if not self._target:
                raise
            # To `load`, it may show that the app is another framework's.
            _preloading.fail_again(self._target, error)
        if not self._has_gone_on:
            self._report(self._audit())
            self._wait()

    def _note(self, order: Order) -> None:
        self._order = order
        if order.get("snapshot"):
            sources.restore(order["snapshot"])
        libraries.exclude(order.get("left", ()))
        if order["op"] == "load":
            self._app, host.gpu_count = order["code"], order["gpu_count"]

    def _wait(self) -> None:
        """Obeys the orders that leave this process a template, until another comes."""
        while True:
            order, self._fd = _control.receive()
            self._note(order)
            match order["op"]:
                case "fork":
                    if _fork(self._fd) and self._safety:
                        self._safety.seeds.after_fork()
                case "learn":
                    finding = _preloading.learn(order["lesson"], self._find_obstacle)
                    self._report(finding or self._audit())
                case "leave":
                    _control.exit_cleanly()
                case "remember":
                    pass
                case _:
                    return

    def _stop(self, first: SourceFileLoader | None, modules: Sequence[str]) -> None:
        """Returns in each process that is to run the user's code."""
        if self._safety:
            # What the adapter has imported is no library's fault.
            self._finding = self._audit(asks_torch=False) or _preloading.import_leading(
                first, modules, lambda: self._find_obstacle(asks_torch=False)
            )
        while self._order["op"] in ("import", "load"):
            self._report(self._finding or self._audit())
            self._wait()

        self._has_gone_on = True
        self._target = modules[-1] if modules else None
        order = self._order
        if order["op"] == "serve":
            self._release()
        elif self._safety and self._may_share_weights():
            self._safety.expect_users_code()
        temp_folder.enter()
        for listener in boundary.rank_listeners:
            listener(order.get("replica", {}).get("rank", 0))
        _preload_recorder.begin(teaches=self._safety is not None and order.get("teach", True))

    def _may_share_weights(self) -> bool:
        is_in_file = '"share_weights": true' in json.dumps(self._app)
        return is_in_file or self._order["op"] == "construct" or self._order["share_weights"]

    def _describe(self, code: Code) -> None:
        app = dataclasses.asdict(code.describe())
        identity = app.pop("identity") or repr(overrides.strip(self._app))
        app |= sources.describe(identity) | {"warnings": errors.warnings}
        _control.send("described", app=app, uses_cuda=_audit.uses_cuda())

    def _construct(self, code: Code) -> Code:
        """Returns in a replica."""
        if finding := self._finding or self._audit():
            self._report(finding, has_only_imported=True)
            self._wait()
            return code
        _preload_recorder.stop_teaching()
        try:
            code = code.construct_once(Replica(**self._order["replica"]))
        except Unshareable as why:
            self._report(Finding(obstacle=str(why)))
        else:
            gc.collect()  # What loading left in cycles would otherwise be frozen for good.
            self._report(self._audit())
        self._wait()
        temp_folder.enter()
        _preload_recorder.begin(teaches=self._order["teach"])
        return code

    def _release(self) -> None:
        os.environ.update(self._order["device_env"])
        if self._safety:
            self._safety.release()

    def _take_seat(self) -> None:
        if not self._order["teach"]:
            _preload_recorder.stop_teaching()
        with _preload_recorder.excusing():
            self._release()
            if self._order["threads"]:
                _thread_pools.resize(self._order["threads"])

    def _find_obstacle(self, *, asks_torch: bool = True) -> str | None:
        if not self._safety:
            return None
        self._safety.prepare()
        # A collection writes to every object that it visits, which would unshare their pages.
        gc.freeze()
        return _audit.find_obstacle(self._baseline, asks_torch=asks_torch)

    def _audit(self, *, asks_torch: bool = True) -> Finding | None:
        obstacle = self._find_obstacle(asks_torch=asks_torch)
        return Finding(obstacle=obstacle) if obstacle else None

    def _report(self, finding: Finding | None, **fields: Any) -> None:
        _heap.trim()
        if self._safety and not finding:
            _heap.fill_holes()
        found = dataclasses.asdict(finding) if finding else {}
        _control.send("loaded", uses_cuda=_audit.uses_cuda(), **found, **fields)


def _fork(wire_fd: int) -> bool:
    """Returns true in the copy. It forks twice, so that the keeper becomes the copy's parent."""
    output.flush()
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
    _control.send("hello", pid=os.getpid())
    temp_folder.hold_inherited()
    return True
