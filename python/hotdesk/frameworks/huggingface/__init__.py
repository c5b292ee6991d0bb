"""Hugging Face Inference Endpoints: a folder with a `handler.py`, or a model with none."""

import dataclasses
import importlib
import os
from typing import Any

from hotdesk import spec
from hotdesk.base.errors import UserError
from hotdesk.frameworks.huggingface import _folder, _target
from hotdesk.frameworks.huggingface.common import _container, _model
from hotdesk.spec.adapter import Code

__all__ = ["import_module", "load", "read"]

_PORT = 5000


def read(target: spec.Target) -> spec.Manifest:
    if os.environ.get("AIP_MODE") == "PREDICTION":
        raise UserError("Vertex AI's routes are not supported. Unset AIP_MODE, and use /predict")
    name, found = _target.find(target)

    listed = os.path.join(found.path, "requirements.txt")
    if isinstance(found, _folder.Folder) and os.path.isfile(listed):
        from hotdesk.environments import layers

        found = dataclasses.replace(found, env=layers.for_file(listed))

    name = target.name or name or "default"
    return spec.Manifest(
        apps=[spec.AppManifest(name=name, template=found.template())], http=spec.Http(port=_PORT)
    )


def import_module(code: dict[str, Any]) -> None:
    if "task" in code:
        with _container.naming_missing_packages():
            importlib.import_module("transformers.pipelines")
        return
    from hotdesk.frameworks.huggingface import _handler

    folder = _folder.Folder(**code)
    _handler.import_file(folder.path, folder.file_name, folder.module_name)


def load(code: dict[str, Any]) -> Code:
    if "task" in code:
        from hotdesk.frameworks.huggingface.pipelines import ModelCode

        return ModelCode(_model.Model(**code))
    from hotdesk.frameworks.huggingface._handler import HandlerCode

    return HandlerCode(_folder.Folder(**code))
