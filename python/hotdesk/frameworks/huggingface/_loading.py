"""Imports a handler, or the libraries of a default pipeline."""

import importlib
from typing import Any

from hotdesk.frameworks.huggingface import _handler
from hotdesk.frameworks.huggingface._target import Folder
from hotdesk.frameworks.huggingface.common import _container
from hotdesk.frameworks.huggingface.common._model import Model
from hotdesk.spec.adapter import Code


def import_module(code: dict[str, Any]) -> None:
    if "task" in code:
        with _container.naming_missing_packages():
            importlib.import_module("transformers.pipelines")
    else:
        folder = Folder(**code)
        _handler.import_file(folder.path, folder.file_name, folder.module_name)


def load(code: dict[str, Any]) -> Code:
    if "task" in code:
        from hotdesk.frameworks.huggingface.pipelines import ModelCode

        return ModelCode(Model(**code))
    return _handler.HandlerCode(Folder(**code))
