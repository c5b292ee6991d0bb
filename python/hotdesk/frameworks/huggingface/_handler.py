"""Importing the user's handler, and constructing it."""

import importlib.machinery
import importlib.util
import inspect
import os
import sys
from typing import Any

from hotdesk.frameworks.huggingface import _container, _routes
from hotdesk.frameworks.huggingface._folder import Folder
from hotdesk.worker import spec
from hotdesk.worker.adapter import Lifecycle, Replica
from hotdesk.worker.errors import UserError


class HandlerCode:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._file = os.path.join(folder.path, folder.file_name)
        self._where = f"{folder.class_name} in {self._file}"
        _container.provide_logging()
        with _container.naming_missing_packages():
            self._class = self._import_class()

    def describe(self) -> spec.App:
        deployment = spec.Deployment(
            name=self._folder.class_name,
            template=self._folder.template(),
            lanes=_routes.LANES,
            scaling=spec.Scaling(
                min_replicas=1, max_replicas=spec.REPLICAS_MAX, target_ongoing_requests=1
            ),
            takes_any_gpu=True,
            repeatable=True,
        )
        return spec.App(
            route_prefix=self._folder.route_prefix, deployments=[deployment], probes=_routes.PROBES
        )

    def construct(self, replica: Replica) -> Lifecycle:
        try:
            with _container.naming_missing_packages():
                handler = self._class(self._folder.path)
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next:
                raise
            # It never got into the user's code, so a traceback would show nothing of theirs.
            raise UserError(
                f"{self._where} cannot be given the model's folder: {error}. "
                "Give it an __init__(self, path)"
            ) from None
        self._check_call(handler)
        return _routes.serve(handler)

    def _import_class(self) -> Any:
        name = self._folder.module_name
        loader = importlib.machinery.SourceFileLoader(name, self._file)
        found = importlib.util.spec_from_file_location(name, self._file, loader=loader)
        assert found is not None  # It is None only when no loader is given.
        module = sys.modules[name] = importlib.util.module_from_spec(found)
        sys.path.insert(0, self._folder.path)
        loader.exec_module(module)

        if not hasattr(module, self._folder.class_name):
            raise UserError(
                f"{self._file} has no class {self._folder.class_name}. Define it, with "
                "__init__(self, path) and __call__(self, data)"
            )
        return getattr(module, self._folder.class_name)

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
