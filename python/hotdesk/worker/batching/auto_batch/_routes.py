"""Runs the `def` routes of Starlette and FastAPI one at a time, under `_scheduler`'s run lock.

It wraps anyio's thread pool. A route that has run without ever calling a model stays concurrent.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from hotdesk.base.import_hooks import after_import, replacing
from hotdesk.worker.batching.auto_batch import _scheduler

# The functions that pass `run_in_threadpool` a route, rather than a dependency or a file's read.
_CALLERS = {
    ("fastapi.routing", "run_endpoint_function"),
    ("fastapi.routing", "app"),
    ("starlette.routing", "app"),
    ("starlette.endpoints", "dispatch"),
}
_FRAMES_MAX = 6

_calls_a_model: dict[object, bool] = {}  # By a route's code.


def watch() -> None:
    after_import("anyio.to_thread", _wrap)


def _wrap(to_thread: Any) -> None:
    original = to_thread.run_sync

    def launch(function: Callable[[], Any]) -> Any:
        """Bypasses anyio's thread limit, which handlers that wait for a batch could use up."""
        return original(function, limiter=sys.modules["anyio"].CapacityLimiter(1))

    async def take_turn(function: Callable[[], Any], route: Any, key: object) -> Any:
        turn = _scheduler.Turn(function, route, launch)
        try:
            result = await _scheduler.perform(turn)
            _calls_a_model.setdefault(key, False)
            return result
        finally:
            if turn.has_called_model:
                _calls_a_model[key] = True

    async def observe(function: Callable[[], Any], key: object, options: dict[str, Any]) -> Any:
        def run() -> Any:
            _scheduler.this_thread.on_model = lambda: _calls_a_model.update({key: True})
            try:
                return function()
            finally:
                _scheduler.this_thread.on_model = None

        return await original(run, **options)

    @replacing(to_thread, "run_sync")
    def run_sync(func: Callable[..., Any], *args: Any, **options: Any) -> Any:
        if not _is_called_for_route(sys._getframe(1)):
            return original(func, *args, **options)
        route = func
        while isinstance(route, functools.partial):
            is_fastapis = getattr(route.func, "__module__", "").startswith("fastapi.")
            route = route.keywords.get("function", route.func) if is_fastapis else route.func
        key = getattr(inspect.unwrap(route), "__code__", type(route))
        function = functools.partial(func, *args)
        if _calls_a_model.get(key, True):
            return take_turn(function, route, key)
        return observe(function, key, options)


def _is_called_for_route(frame: FrameType | None) -> bool:
    for _ in range(_FRAMES_MAX):
        if frame is None:
            break
        module = frame.f_globals.get("__name__", "")
        if not module.startswith("hotdesk.") and not module.endswith(".concurrency"):
            return (module, frame.f_code.co_name) in _CALLERS
        frame = frame.f_back
    return False
