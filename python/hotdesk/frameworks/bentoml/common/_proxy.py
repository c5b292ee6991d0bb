"""What `bentoml.depends` gives: a service's methods, which run in its own replicas."""

import contextlib
import functools
import io
import json
import os
import tempfile
from collections.abc import AsyncIterator, Callable, Iterator
from email.message import Message
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from hotdesk.frameworks.bentoml.common import _describing, _private
from hotdesk.frameworks.bentoml.common._tunnel import Head, Request
from hotdesk.worker import calls


def path_of(service: Any, route: str) -> str:
    parts = getattr(service, "path_prefix", None) or "", route
    return "/" + "/".join(filter(None, (part.strip("/") for part in parts)))


def has_own_readiness(service: Any) -> bool:
    """Whether its /readyz depends on more than the core knows."""
    if hasattr(service.inner, "__is_ready__"):
        return True
    return any(
        not _private.is_ours(each) or has_own_readiness(each.on)
        for each in service.dependencies.values()
    )


@contextlib.contextmanager
def cancelling(call: calls.Call) -> Iterator[calls.Call]:
    """A call that no one waits for any more should not keep its place in the queue."""
    try:
        yield call
    finally:
        if not call.is_done:
            call.cancel()


class _Link:
    """Sends a request to the service, and turns its reply into a value or BentoML's exception."""

    def __init__(self, app: str, service: Any) -> None:
        self.app, self.service = app, service
        self._files: tempfile.TemporaryDirectory[str] | None = None

    def close(self) -> None:
        if self._files:
            self._files.cleanup()

    def ask(self, request: Request, read: Callable[[Head, bytes], Any]) -> Any:
        with _as_bentoml_errors():
            head, body = self._start(request).result()
        return read(_checked(head, body), body)

    async def ask_async(self, request: Request, read: Callable[[Head, bytes], Any]) -> Any:
        with _as_bentoml_errors(), cancelling(self._start(request)) as call:
            head, body = await call
        return read(_checked(head, body), body)

    def stream(self, request: Request, api: Any) -> Iterator[Any]:
        with _as_bentoml_errors(), cancelling(self._start(request, is_stream=True)) as call:
            if (head := next(call)).status >= 400:
                _checked(head, b"".join(call))
            for chunk in call:
                yield _value_of(api, chunk, isinstance(chunk, _private.Pickled))

    async def stream_async(self, request: Request, api: Any) -> AsyncIterator[Any]:
        with _as_bentoml_errors(), cancelling(self._start(request, is_stream=True)) as call:
            if (head := await anext(call)).status >= 400:
                _checked(head, b"".join([chunk async for chunk in call]))
            async for chunk in call:
                yield _value_of(api, chunk, isinstance(chunk, _private.Pickled))

    def _start(self, request: Request, *, is_stream: bool = False) -> calls.Call:
        route = calls.Route(
            app=self.app,
            deployment=self.service.name,
            method=request.path.strip("/") or "__call__",
            path=request.path,
            is_stream=is_stream,
        )
        return calls.start(route, (request,), {})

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
        self._files = self._files or tempfile.TemporaryDirectory(prefix="bentoml-client-")
        with tempfile.NamedTemporaryFile(suffix=name, dir=self._files.name, delete=False) as file:
            file.write(body)
        return Path(file.name)


@contextlib.contextmanager
def _as_bentoml_errors() -> Iterator[None]:
    try:
        yield
    except calls.Refused as refusal:
        raise _private.exception_for(refusal.status, refusal.text) from None
    except calls.RemoteError as error:
        raise _private.exception_for(500, str(error)) from None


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
    """Its calls block, or else return something to await."""

    def __init__(self, link: _Link, api: Any, is_async: bool) -> None:
        self._link, self._api = link, api
        self._ask = link.ask_async if is_async else link.ask
        self._stream = link.stream_async if is_async else link.stream
        self._path = path_of(link.service, api.route)
        self._read = functools.partial(link.read_result, api)
        self.__name__, self.__doc__ = api.name, api.doc

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        request = Request("POST", self._path, body=_private.encode_input(self._api, args, kwargs))
        if self._api.is_stream:
            return self._stream(request, self._api)
        return self._ask(request, self._read)


class _TaskMethod(_Method):
    def submit(self, /, *args: Any, **kwargs: Any) -> Any:
        body = _private.encode_input(self._api, args, kwargs)
        return self._ask(Request("POST", f"{self._path}/submit", body=body), self._read_task)

    def get(self, task_id: str) -> Any:
        return self._ask(self._about(task_id, "GET", "get"), self._read)

    def get_status(self, task_id: str) -> Any:
        return self._ask(
            self._about(task_id, "GET", "status"),
            lambda _, body: _private.task_status(json.loads(body)["status"]),
        )

    def cancel(self, task_id: str) -> Any:
        return self._ask(self._about(task_id, "PUT", "cancel"), lambda *_: None)

    def retry(self, task_id: str) -> Any:
        return self._ask(self._about(task_id, "POST", "retry"), self._read_task)

    def _about(self, task_id: str, method: str, action: str) -> Request:
        return Request(method, f"{self._path}/{action}", urlencode({"task_id": task_id}).encode())

    def _read_task(self, _: Head, body: bytes) -> "_Task":
        return _Task(self, json.loads(body)["task_id"])


class _Task:
    def __init__(self, method: _TaskMethod, task_id: str) -> None:
        self.id = task_id
        for name in "get", "get_status", "cancel", "retry":
            setattr(self, name, functools.partial(getattr(method, name), task_id))


class _Client:
    """With `is_async` None, each method is as its service declared it."""

    def __init__(self, link: _Link, is_async: bool | None) -> None:
        self._methods: dict[str, _Method] = {}
        for name, api in link.service.apis.items():
            kind = _TaskMethod if getattr(api, "is_task", False) else _Method
            as_declared = _describing.is_async(api.func)
            self._methods[name] = kind(link, api, as_declared if is_async is None else is_async)
        vars(self).update(self._methods)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._methods[name](*args, **kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if "__call__" not in self._methods:
            raise TypeError("This service is not callable.")
        return self._methods["__call__"](*args, **kwargs)


class Proxy(_Client):
    def __init__(self, app: str, service: Any) -> None:
        self._link = _Link(app, service)
        self.to_async, self.to_sync = _Client(self._link, True), _Client(self._link, False)
        super().__init__(self._link, None)

    async def __aenter__(self) -> "Proxy":
        return self

    async def is_ready(self, timeout: float | None = None) -> bool:
        """The core holds calls for a service that is starting, so only its own word can say no."""
        if not has_own_readiness(self._link.service):
            return True
        request = Request("GET", path_of(self._link.service, "readyz"))
        try:
            return bool(await self._link.ask_async(request, lambda *_: True))
        except Exception:
            return False

    async def close(self) -> None:
        self._link.close()
