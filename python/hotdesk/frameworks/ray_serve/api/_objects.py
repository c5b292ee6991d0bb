"""Object references: a value from `ray.put`, or a call's result.

As in Ray, neither can change: each get makes a new copy, whose numpy arrays are read-only views.
"""

import asyncio
import concurrent.futures
import contextlib
import pickle
import threading
import time
from collections.abc import Generator
from typing import Any, Generic, SupportsIndex, TypeVar

from hotdesk.frameworks.ray_serve.api import _context, _errors
from hotdesk.worker import calls
from hotdesk.worker.calls import serialization

Value = TypeVar("Value")


def result_of(call: calls.Call, timeout_s: float | None = None) -> Any:
    """Returns `call.result()`, and turns its errors into Ray's exceptions."""
    try:
        return call.result(timeout_s)
    except calls.CallError as error:
        raise _errors.translate(error, call.request_id) from None
    except TimeoutError as error:
        if error is call.error:  # The call raised this error. Our wait did not time out.
            raise
        raise _errors.GetTimeoutError(str(error)) from None


def await_result_of(call: calls.Call) -> Generator[Any, None, Any]:
    try:
        return (yield from call.__await__())
    except calls.CallError as error:
        raise _errors.translate(error, call.request_id) from None


class ObjectRef(Generic[Value]):
    def __init__(self, packed: bytes | memoryview = b"", *, call: calls.Call | None = None) -> None:
        self._packed, self._call = packed, call

    def _is_ready(self) -> bool:
        return self._call is None or self._call.is_done

    def _get(self, timeout_s: float | None = None) -> Any:
        if self._call:
            return result_of(self._call, timeout_s)
        return serialization.unpack(self._packed)

    def __await__(self) -> Generator[Any, None, Any]:
        return (yield from await_result_of(self._call)) if self._call else self._get()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Pickles the value too, since there is no object store to fetch it from."""
        packed = put(self._get())._packed if self._call else self._packed
        return ObjectRef, (pickle.PickleBuffer(packed) if int(protocol) >= 5 else bytes(packed),)

    def hex(self) -> str:
        return f"{id(self):056x}"

    def future(self) -> "concurrent.futures.Future[Value]":
        future: concurrent.futures.Future[Value] = concurrent.futures.Future()

        def resolve() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(self._get())
                except Exception as error:
                    future.set_exception(error)

        if self._call is None:
            resolve()
        else:
            self._call.when_done(resolve, is_blocking=True)
        return future

    def as_future(self) -> "asyncio.Future[Value]":
        return asyncio.wrap_future(self.future())


def put(value: Value) -> ObjectRef[Value]:
    return ObjectRef(b"".join(serialization.pack(value)[0]))


def get(object_refs: Any, *, timeout: float | None = None) -> Any:
    if not isinstance(object_refs, list):
        return _checked(object_refs, "ray.get()")._get(timeout)
    references = [_checked(reference, "ray.get()") for reference in object_refs]
    began = time.monotonic()
    return [
        reference._get(None if timeout is None else began + timeout - time.monotonic())
        for reference in references
    ]


def wait(
    ray_waitables: list[Any], *, num_returns: int = 1, timeout: float | None = None, **_: Any
) -> tuple[list[Any], list[Any]]:
    references = [_checked(reference, "ray.wait()") for reference in ray_waitables]
    if references and not 0 < num_returns <= len(references):
        raise ValueError(f"num_returns must be from 1 to {len(references)}, not {num_returns}")
    pending = [each._call for each in references if each._call and not each._is_ready()]
    if pending and (missing := num_returns - len(references) + len(pending)) > 0:
        _wait_for_some(pending, missing, timeout)
    ready = [reference for reference in references if reference._is_ready()][:num_returns]
    chosen = set(ready)
    return ready, [reference for reference in references if reference not in chosen]


def _wait_for_some(pending: list[calls.Call], count: int, timeout_s: float | None) -> None:
    ended, began = threading.Semaphore(0), time.monotonic()
    with contextlib.ExitStack() as stack:
        for call in pending:
            call.when_done(ended.release, is_blocking=True)
            stack.callback(call.forget, ended.release)
        for _ in range(count):
            ended.acquire(
                timeout=None if timeout_s is None else began + timeout_s - time.monotonic()
            )


def cancel(ray_waitable: Any, **_: Any) -> None:
    if call := _checked(ray_waitable, "ray.cancel()")._call:
        call.cancel()


def _checked(reference: Any, function: str) -> ObjectRef[Any]:
    if isinstance(reference, ObjectRef):
        return reference
    is_response = hasattr(type(reference), "_to_object_ref")
    # In a script, accept a response too: before Ray 2.10, handles there returned ObjectRefs.
    if is_response and _context.current() is None:
        return ObjectRef(call=reference._call)
    raise ValueError(
        f"{function} takes ObjectRefs, not a {type(reference).__name__}"
        + (". Await a response, or ask for its .result()" if is_response else "")
    )
