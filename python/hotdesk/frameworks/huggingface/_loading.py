"""Imports a handler, or the libraries of a default pipeline."""

import importlib
from typing import Any

from hotdesk.frameworks.huggingface._folder import Folder
from hotdesk.frameworks.huggingface.common import _container
from hotdesk.frameworks.huggingface.common._model import Model
from hotdesk.spec.adapter import Code

with _container.naming_missing_packages():  # hotdesk does not require it from Python 3.15 on.
    importlib.import_module("orjson")


def import_module(code: dict[str, Any]) -> None:
    if "task" in code:
        with _container.naming_missing_packages():
            importlib.import_module("transformers.pipelines")
        return
    from hotdesk.frameworks.huggingface import _handler

    folder = Folder(**code)
    _handler.import_file(folder.path, folder.file_name, folder.module_name)


def load(code: dict[str, Any]) -> Code:
    if "task" in code:
        from hotdesk.frameworks.huggingface.pipelines import ModelCode

        return ModelCode(Model(**code))
    from hotdesk.frameworks.huggingface._handler import HandlerCode

    return HandlerCode(Folder(**code))
