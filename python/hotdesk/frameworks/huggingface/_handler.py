"""Imports and constructs the user's handler, and calls it for one request at a time."""

import asyncio
import contextvars
import functools
import importlib.machinery
import importlib.util
import inspect
import os
import sys
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from types import ModuleType
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from hotdesk import spec
from hotdesk.base.errors import UserError
from hotdesk.environments import sources
from hotdesk.frameworks.huggingface._target import Folder
from hotdesk.frameworks.huggingface.common import _codec, _container, _routes
from hotdesk.spec.adapter import Lifecycle, Replica, Service
from hotdesk.worker.batching import auto_batch
from hotdesk.worker.template import temp_folder

Handler = Callable[[dict[str, Any]], object]


@functools.cache
def import_file(folder: str, file_name: str, name: str) -> ModuleType:
    _container.provide_logging()
    temp_folder.give_each_replica_its_own()
    path = os.path.join(folder, file_name)
    loader = importlib.machinery.SourceFileLoader(name, path)
    found = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert found is not None  # None only when no loader is given.
    module = sys.modules[name] = importlib.util.module_from_spec(found)
    sys.path.insert(0, folder)
    with _container.naming_missing_packages():
        loader.exec_module(module)
    return module


class HandlerCode:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        module = import_file(folder.path, folder.file_name, folder.module_name)
        file = os.path.join(folder.path, folder.file_name)
        if not hasattr(module, folder.class_name):
            raise UserError(
                f"{file} has no class {folder.class_name}. Define it, with "
                "__init__(self, path) and __call__(self, data)"
            )
        self._class = getattr(module, folder.class_name)
        self._where = f"{folder.class_name} in {file}"
        self._shared: Handler | None = None

    def describe(self) -> spec.App:
        sources.include_folder(self._folder.path)
        return _routes.describe(
            self._folder.class_name,
            self._folder.template(),
            route_prefix=self._folder.route_prefix,
            slots=1,  # Handlers are not thread-safe.
            target_ongoing_requests=1,
            is_handler=True,
        )

    def construct(self, replica: Replica) -> Lifecycle:
        return _serve(self._make_handler() if self._shared is None else self._shared)

    def construct_once(self, stand_in: Replica) -> "HandlerCode":
        self._shared = self._make_handler()
        return self

    def _make_handler(self) -> Handler:
        try:
            with _container.naming_missing_packages():
                handler: Handler = self._class(self._folder.path)
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next:
                raise
            # The call failed before entering the user's code, so a traceback would not help.
            raise UserError(
                f"{self._where} cannot be given the model's folder: {error}. "
                "Give it an __init__(self, path)"
            ) from None
        self._check_call(handler)
        return handler

    def _check_call(self, handler: object) -> None:
        """Refuses at the start a handler that would fail every request."""
        if not callable(handler):
            raise UserError(f"{self._where} cannot be called. Give it a __call__(self, data)")
        kinds = inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction
        if any(is_kind(type(handler).__call__) for is_kind in kinds):
            raise UserError(
                f"the __call__ of {self._where} is async or a generator, which is not supported. "
                "Make it a plain def that returns the whole result"
            )


@asynccontextmanager
async def _serve(handler: Handler) -> AsyncIterator[Service]:
    task = os.environ.get("HF_TASK")

    def answer(request: Request, body: bytes) -> Response:
        """Decodes, calls the handler and encodes, all off the event loop: images can be slow."""
        try:
            accepted = _codec.accepted_types(request)
            return _codec.encode(handler(_codec.decode(request, body, task=task)), accepted)
        except BaseException as error:  # Even SystemExit ends only this call.
            return _routes.failure(error)

    async def predict(request: Request, body: bytes) -> Response:
        if auto_batch.is_on():
            return await auto_batch.call(lambda: answer(request, body), owner=handler)
        context = contextvars.copy_context()  # Carries the request's id to the thread.
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(thread, context.run, answer, request, body)

    with ThreadPoolExecutor(1, thread_name_prefix="handler") as thread:
        yield Service(
            app=functools.partial(_routes.respond, predict), runs_on_after_disconnect=True
        )
