"""The proxy that `bentoml.depends` gives. Its methods call the service's deployment."""

import contextlib
import functools
import io
import json
import os
import tempfile
from collections.abc import AsyncIterator, Callable, Iterator
from email.message import Message
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from urllib.parse import urlencode

from hotdesk.frameworks.bentoml.common import _describing, _private
from hotdesk.frameworks.bentoml.common._tunnel import Head, Request
from hotdesk.worker import calls


def path_of(service: Any, route: str) -> str:
    parts = getattr(service, "path_prefix", None) or "", route
    return "/" + "/".join(filter(None, (part.strip("/") for part in parts)))


def has_own_readiness(service: Any) -> bool:
    """Whether the service or a dependency has an `__is_ready__` hook or a remote dependency."""
    if hasattr(service.inner, "__is_ready__"):
        return True
    return any(
        not _private.is_local(each) or has_own_readiness(each.on)
        for each in service.dependencies.values()
    )


@contextlib.contextmanager
def calling(route: calls.Route, argument: Any) -> Iterator[calls.Call]:
    """Starts a call. Cancels it if the caller stops waiting, so that it leaves the queue."""
    call = calls.start(route, (argument,), {})
    try:
        yield call
    finally:
        if not call.is_done:
            call.cancel()


class _Transport:
    """Sends a request to the service, and turns its reply into a value or BentoML's exception."""

    def __init__(self, app: str, service: Any) -> None:
        self.app, self.service = app, service
        self.files: tempfile.TemporaryDirectory[str] | None = None  # Holds the files in replies.

    def send(self, request: Request, read: Callable[[Head, bytes], Any]) -> Any:
        with self._calling(request) as call:
            head, body = call.result()
        return read(_checked(head, body), body)

    async def send_async(self, request: Request, read: Callable[[Head, bytes], Any]) -> Any:
        with self._calling(request) as call:
            head, body = await call
        return read(_checked(head, body), body)

    def stream(self, request: Request, api: Any) -> Iterator[Any]:
        with self._calling(request, is_stream=True) as call:
            if (head := next(call)).status >= 400:
                _checked(head, b"".join(call))
            for chunk in call:
                yield _value_of(api, chunk, isinstance(chunk, _private.Pickled))

    async def stream_async(self, request: Request, api: Any) -> AsyncIterator[Any]:
        with self._calling(request, is_stream=True) as call:
            if (head := await anext(call)).status >= 400:
                _checked(head, b"".join([chunk async for chunk in call]))
            async for chunk in call:
                yield _value_of(api, chunk, isinstance(chunk, _private.Pickled))

    @contextlib.contextmanager
    def _calling(self, request: Request, *, is_stream: bool = False) -> Iterator[calls.Call]:
        route = calls.Route(
            app=self.app,
            deployment=self.service.name,
            method=request.path.strip("/") or "__call__",
            path=request.path,
            is_stream=is_stream,
        )
        try:
            with calling(route, request) as call:
                yield call
        except calls.Refused as refusal:
            raise _private.exception_for(refusal.status, refusal.text) from None
        except calls.RemoteError as error:
            raise _private.exception_for(500, str(error)) from None

    def read_result(self, api: Any, head: Head, body: bytes) -> Any:
        schema = _output_schema(api.output_spec)
        if schema.get("type") != "file" or b"pickled" in head.headers:
            return _value_of(api, body, b"pickled" in head.headers)
        if schema.get("pil"):
            from PIL import Image

            return Image.open(io.BytesIO(body))
        headers = Message()
        headers["content-disposition"] = head.headers.get(b"content-disposition", b"").decode()
        name = os.path.basename(headers.get_filename(""))
        self.files = self.files or tempfile.TemporaryDirectory(prefix="bentoml-client-")
        with tempfile.NamedTemporaryFile(suffix=name, dir=self.files.name, delete=False) as file:
            file.write(body)
        return Path(file.name)


def _checked(head: Head, body: bytes) -> Head:
    if head.status >= 400:
        raise _private.exception_for(head.status, body.decode(errors="replace"))
    return head


@functools.cache
def _output_schema(output_spec: Any) -> dict[str, Any]:
    return dict(output_spec.model_json_schema())


def _value_of(api: Any, body: bytes, is_pickled: bool) -> Any:
    if is_pickled:
        return _private.decode_output(api, body)
    if _output_schema(api.output_spec).get("format") != "binary":
        with contextlib.suppress(UnicodeDecodeError):
            return body.decode()
    return body


class _Method:
    """One method of a service. A call blocks, or returns an awaitable if `is_async`."""

    def __init__(self, transport: _Transport, api: Any, is_async: bool) -> None:
        self._transport, self._api = transport, api
        self._send = transport.send_async if is_async else transport.send
        self._stream = transport.stream_async if is_async else transport.stream
        self._path = path_of(transport.service, api.route)
        self._read = functools.partial(transport.read_result, api)
        self.__name__, self.__doc__ = api.name, api.doc

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        request = Request("POST", self._path, body=_private.encode_input(self._api, args, kwargs))
        if self._api.is_stream:
            return self._stream(request, self._api)
        return self._send(request, self._read)


class _TaskMethod(_Method):
    def submit(self, /, *args: Any, **kwargs: Any) -> Any:
        body = _private.encode_input(self._api, args, kwargs)
        return self._send(Request("POST", f"{self._path}/submit", body=body), self._read_task)

    def get(self, task_id: str) -> Any:
        return self._send(self._request(task_id, "GET", "get"), self._read)

    def get_status(self, task_id: str) -> Any:
        request = self._request(task_id, "GET", "status")
        return self._send(request, lambda _, body: _private.task_status(json.loads(body)["status"]))

    def cancel(self, task_id: str) -> Any:
        return self._send(self._request(task_id, "PUT", "cancel"), lambda *_: None)

    def retry(self, task_id: str) -> Any:
        return self._send(self._request(task_id, "POST", "retry"), self._read_task)

    def _request(self, task_id: str, method: str, action: str) -> Request:
        return Request(method, f"{self._path}/{action}", urlencode({"task_id": task_id}).encode())

    def _read_task(self, _: Head, body: bytes) -> SimpleNamespace:
        """Returns the handle of a submitted task: its id, and our methods bound to that id."""
        task_id, names = json.loads(body)["task_id"], ("get", "get_status", "cancel", "retry")
        methods = {name: functools.partial(getattr(self, name), task_id) for name in names}
        return SimpleNamespace(id=task_id, **methods)


class _Client:
    """A service's methods. If `is_async` is None, each is sync or async as it was declared."""

    def __init__(self, transport: _Transport, is_async: bool | None) -> None:
        self._methods: dict[str, _Method] = {}
        for name, api in transport.service.apis.items():
            kind = _TaskMethod if getattr(api, "is_task", False) else _Method
            as_declared = _describing.is_async(api.func)
            self._methods[name] = kind(
                transport, api, as_declared if is_async is None else is_async
            )
        vars(self).update(self._methods)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._methods[name](*args, **kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if "__call__" not in self._methods:
            raise TypeError("This service is not callable.")
        return self._methods["__call__"](*args, **kwargs)


class Proxy(_Client):
    def __init__(self, app: str, service: Any) -> None:
        self._transport = _Transport(app, service)
        self.to_async, self.to_sync = (
            _Client(self._transport, True),
            _Client(self._transport, False),
        )
        super().__init__(self._transport, None)

    async def __aenter__(self) -> "Proxy":
        return self

    async def is_ready(self, timeout: float | None = None) -> bool:
        """Calls /readyz if it has custom checks. Else True: the core queues calls during starts."""
        if not has_own_readiness(self._transport.service):
            return True
        request = Request("GET", path_of(self._transport.service, "readyz"))
        try:
            return bool(await self._transport.send_async(request, lambda *_: True))
        except Exception:
            return False

    async def close(self) -> None:
        if self._transport.files:
            self._transport.files.cleanup()
