"""From what the user typed to a folder that has a handler or a model."""

import dataclasses
import os
from typing import Any

from hotdesk import spec
from hotdesk.base.errors import UserError
from hotdesk.frameworks.huggingface import _folder, _hub
from hotdesk.frameworks.huggingface._folder import Folder
from hotdesk.frameworks.huggingface.common import _model
from hotdesk.frameworks.huggingface.common._model import Model

# Where Inference Endpoints puts the model, and where its container looks by default.
_CONTAINER_FOLDERS = "/repository", "/opt/huggingface/model"
_PORT = 5000


def recognises_folder(path: str) -> bool:
    """An empty folder counts if HF_MODEL_ID names a model to put in its place."""
    return bool(_folder.find(path, route_prefix="/") or _model.is_in(path) or _locate(path)[1])


def explain_empty(path: str) -> str:
    return f"there is no handler.py in {os.path.abspath(path)}, and no model's config.json"


def read(target: spec.Target) -> spec.Manifest:
    if os.environ.get("AIP_MODE") == "PREDICTION":
        raise UserError("Vertex AI's routes are not supported. Unset AIP_MODE, and use /predict")
    name, found = _find(target)

    listed = os.path.join(found.path, "requirements.txt")
    if isinstance(found, Folder) and os.path.isfile(listed):
        from hotdesk.environments import layers

        found = dataclasses.replace(found, env=layers.for_file(listed))

    app = spec.AppManifest(name=target.name or name or "default", template=found.template())
    return spec.Manifest(apps=[app], http=spec.Http(port=_PORT))


def _find(target: spec.Target) -> tuple[str, Folder | Model]:
    """Also returns the name that the app has by default."""
    arguments, route_prefix = dict(target.arguments), target.route_prefix or "/"
    path, hub_name = _locate(target.text)
    if hub_name:
        path = _hub.download(hub_name, _take_revision(arguments))
    folder = _folder.find(path, route_prefix=route_prefix)
    name = os.path.basename(hub_name or (folder.path if folder else os.path.abspath(path)))

    if folder and hub_name and not _model.trusts_remote_code():
        raise UserError(
            f"{hub_name} is served by its {folder.file_name}, which is code from the Hub. To run "
            f"that, set HF_TRUST_REMOTE_CODE=1. To serve the bare model instead, name a folder "
            f"that this has filled:\n\n    hf download {hub_name} --exclude {folder.file_name} "
            "--local-dir FOLDER"
        )
    if folder and arguments:
        raise UserError(
            f"a handler takes no arguments, but got {next(iter(arguments))}=... "
            "Pass settings to it in environment variables"
        )
    if folder:
        if hub_name:
            _hub.download(hub_name, os.path.basename(path), is_whole=True)
        return name, folder

    if not _model.is_in(path):
        raise UserError(f"{explain_empty(path)}. Name the folder that has one")
    return name, _model.describe(os.path.abspath(path), arguments, route_prefix=route_prefix)


def _take_revision(arguments: dict[str, Any]) -> str | None:
    if "revision" not in arguments:
        return os.environ.get("HF_REVISION") or None
    revision = arguments.pop("revision")
    if not (isinstance(revision, str) and revision):  # YAML reads the tag 1.10 as the number 1.1.
        raise UserError(f"revision is {revision!r}. Write a branch, a tag or a commit, in quotes")
    return revision


def _locate(text: str) -> tuple[str, str | None]:
    """A path, or else a name on the Hub. A bare `hf:` goes by the container's variables."""
    from_variable = os.environ.get("HF_MODEL_ID") or None
    if os.path.exists(text):
        is_empty = os.path.isdir(text) and not os.listdir(text)
        return text, from_variable if is_empty else None

    if name := os.path.expanduser(text.removeprefix("hf:")):
        if os.path.isdir(name):
            return name, None
        if name.startswith((".", "/")):
            raise UserError(f"there is no folder {name!r}. Name one, or a model on the Hub")
        return "", name

    chosen = os.environ.get("HF_MODEL_DIR")
    for folder in [chosen] if chosen else [] if from_variable else _CONTAINER_FOLDERS:
        if os.path.isdir(folder) and os.listdir(folder):
            return folder, None
    if not from_variable:
        raise UserError(
            "hf: names no model. Write hf:OWNER/NAME, set HF_MODEL_ID, or set HF_MODEL_DIR to a "
            "folder that has one"
        )
    return "", from_variable
