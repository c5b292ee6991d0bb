"""Records the libraries that a replica imports, so that its template can preload them.

Importing a library sooner must not change what it does. Each record has the settings that the
library saw, which the template replays. Recording ends for good at the first import that follows
any other kind of change, or that leads back to the user's code. A later replica checks that it sets
the same variables before it uses a preloaded library. src/launch/template.h is the core's half.
"""

import asyncio
import atexit
import builtins
import contextlib
import json
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import Any, TypedDict

from hotdesk.base import output
from hotdesk.environments import libraries
from hotdesk.worker import _control
from hotdesk.worker.template import _intercepting
from hotdesk.worker.template._import_settings import Baseline, Changes
from hotdesk.worker.template._patches import Patches

_IMPORTS_MAX = 2000  # Limits recording, which slows code that keeps retrying a missing module.
_RECORD_BYTES_MAX = 2 << 20
_REPORTS_MAX = 4  # Each report of imports costs the template a fork and a fork-safety check.
_REPORT_DELAY_S = 1.0  # A request's imports go in one report.


class Step(TypedDict):
    module: str
    changes: Changes
    has_known_importer: bool  # A well-known library imported it.


_baseline: Baseline | None = None
_recorder: "_Recorder | None" = None
_checker: "_Checker | None" = None
may_record = True  # False if this process was changed in a way that a recorder would miss.
# For each preloaded library: the names of the variables set for it, and its whole environment.
_expected: dict[str, tuple[set[str], dict[str, str | None]]] = {}


def expect(module: str, env: dict[str, str | None]) -> None:
    """Remembers the environment in which a template is about to preload a module."""
    _expected[module] = set(env), {**os.environ, **env}


def begin(*, records: bool) -> None:
    """Starts recording and checking. Call it just before this process runs the user's code."""
    global _baseline, _recorder, _checker
    _baseline = Baseline()
    _checker = _Checker(_baseline) if _expected else None
    _recorder = _Recorder(_baseline) if records and may_record else None


def stop_recording() -> None:
    global _recorder
    if _recorder:
        _recorder.stop()
    _recorder = None


@contextlib.contextmanager
def ignoring_changes() -> Iterator[None]:
    """Keeps the changes that hotdesk itself makes from counting as the user's."""
    assert _baseline
    with _recorder.ignoring_changes() if _recorder else _baseline.following():
        yield


def on_ready() -> None:
    """Ends checking and sends the first report. Call it on the loop, before the first request."""
    if _checker:
        _checker.finish()
    if _recorder:
        _recorder.report()


class _Recorder:
    def __init__(self, baseline: Baseline) -> None:
        self._baseline = baseline
        self._patches: Patches | None = Patches()  # None once recording has stopped.
        self._steps: list[Step] = []
        self._imports = self._reports = self._bytes = 0
        self._is_in_library = False
        self._loop: asyncio.AbstractEventLoop | None = None
        self._env_when_ready: object = None
        self._hook = _intercepting.imports(self._import)

    def report(self) -> None:
        """Sends the imports so far. Imports by later requests schedule further reports."""
        if not self._loop:
            self._loop = asyncio.get_running_loop()
            self._env_when_ready = self._baseline.env_changes()
        steps, self._steps = self._steps, []
        _control.send("imported", modules=steps)
        self._reports += 1
        if self._reports == _REPORTS_MAX:
            self.stop()

    def stop(self) -> None:
        self._patches = None
        self._hook.end()

    @contextlib.contextmanager
    def ignoring_changes(self) -> Iterator[None]:
        if self._patches and self._patches.find():
            self.stop()
        with self._baseline.following():
            yield
        if self._patches:
            self._patches.accept()

    def _import(self, original: Any, name: str, *rest: Any) -> Any:
        patches = self._patches
        if patches and name not in sys.modules:
            is_library = libraries.is_preloadable(name)
            if self._is_in_library:
                if not is_library:
                    self.stop()
            elif not is_library:
                patches.expect(name.partition(".")[0])
            elif "." not in name and libraries.is_missing(name):
                self._count_import()
            elif step := self._make_step(name, patches):
                return self._import_library(original, step, *rest)
            else:
                self.stop()
        return original(name, *rest)

    def _count_import(self) -> None:
        self._imports += 1
        if self._imports == _IMPORTS_MAX:
            self.stop()

    def _make_step(self, name: str, patches: Patches) -> Step | None:
        """Returns the record, or None if the import could go differently in a template."""
        changes, has_known_importer = self._baseline.changes(), libraries.is_well_known(_importer())
        if changes is None or patches.find():
            return None
        if patches.is_configured and not (has_known_importer or libraries.is_standard(name)):
            return None
        # A replica cannot verify variables that were set after it began to serve.
        if self._loop and changes["env"] != self._env_when_ready:
            return None
        step = Step(module=name, changes=changes, has_known_importer=has_known_importer)
        try:
            self._bytes += len(json.dumps(step, ensure_ascii=False).encode())
        except UnicodeError:
            return None
        return step if self._bytes <= _RECORD_BYTES_MAX else None

    def _import_library(self, original: Any, step: Step, *rest: Any) -> Any:
        self._is_in_library = True
        count = len(sys.modules)
        try:
            with self._baseline.following():  # Not the user's changes: a preload repeats them.
                module = original(step["module"], *rest)
        finally:
            self._is_in_library = False
            self._count_import()
            if self._patches and len(sys.modules) != count:
                self._patches.accept()
        if self._patches:
            self._steps.append(step)
            if self._loop and len(self._steps) == 1:
                with contextlib.suppress(RuntimeError):  # The loop has closed.
                    later = self._loop.call_later
                    self._loop.call_soon_threadsafe(later, _REPORT_DELAY_S, self.report)
        return module


def _importer() -> str:
    """Returns the module whose code asked for the import that is beginning."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        name = str(frame.f_globals.get("__name__"))
        if not (libraries.is_standard(name) or name in (__name__, _intercepting.__name__)):
            return name
    return ""


class _Checker:
    """Compares this replica's environment with the one that each preloaded library saw."""

    def __init__(self, baseline: Baseline) -> None:
        self._baseline = baseline
        self._hooks = (
            _intercepting.imports(self._import_module),
            _intercepting.Interception(builtins, "__import__", self._import_statement),
        )

    def finish(self) -> None:
        """Checks the remaining libraries, which only other libraries import."""
        for hook in self._hooks:
            hook.end()
        for names, seen in _expected.values():
            _compare(names, seen)

    def _import_module(self, original: Any, name: str, *rest: Any) -> Any:
        self._check(name)
        return original(name, *rest)

    def _import_statement(
        self,
        original: Any,
        name: str,
        globals: Any = None,
        locals: Any = None,
        fromlist: Any = (),
        level: int = 0,
    ) -> Any:
        if not level:
            self._check(name)
            for member in fromlist or ():
                self._check(f"{name}.{member}")
        return original(name, globals, locals, fromlist, level)

    def _check(self, module: str) -> None:
        if expected := _expected.pop(module, None):
            _compare(expected[0] | self._baseline.env_changes().keys(), expected[1])


def _compare(names: set[str], seen: dict[str, str | None]) -> None:
    """Asks for a new replica if a variable differs. Does not raise: user code could catch that."""
    if any(os.environ.get(name) != seen.get(name) for name in names):
        atexit._run_exitfuncs()
        output.flush()
        _control.send("diverged")
        threading.Event().wait()  # The core kills this process, and starts another.
