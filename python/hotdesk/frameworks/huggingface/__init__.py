"""Hugging Face Inference Endpoints: a model folder with a `handler.py`."""

import os
from typing import Any

from hotdesk.frameworks.huggingface import _folder
from hotdesk.worker import spec
from hotdesk.worker.adapter import Code
from hotdesk.worker.errors import UserError

__all__ = ["import_module", "load", "read"]

_PORT = 5000


def read(target: spec.Target) -> spec.Outline:
    if target.arguments:
        raise UserError(
            f"a handler takes no arguments, but got {next(iter(target.arguments))}=... "
            "Pass settings to it in environment variables"
        )
    if os.environ.get("AIP_MODE") == "PREDICTION":
        raise UserError("Vertex AI's routes are not supported. Unset AIP_MODE, and use /predict")
    folder = _folder.find(target.text, route_prefix=target.route_prefix or "/")

    if os.path.isfile(listed := os.path.join(folder.path, "requirements.txt")):
        from hotdesk.worker import requirements

        requirements.require_file(listed)

    name = target.name or os.path.basename(folder.path) or "default"
    return spec.Outline(
        apps=[spec.AppOutline(name=name, template=folder.template())], http=spec.Http(port=_PORT)
    )


def import_module(code: dict[str, Any]) -> None:
    from hotdesk.frameworks.huggingface import _handler

    folder = _folder.Folder(**code)
    _handler.import_file(folder.path, folder.file_name, folder.module_name)


def load(code: dict[str, Any]) -> Code:
    from hotdesk.frameworks.huggingface._handler import HandlerCode

    return HandlerCode(_folder.Folder(**code))
