"""From what the user typed to a folder that has a handler or a model."""

import os

from hotdesk.frameworks.huggingface import _folder, _hub, _model
from hotdesk.frameworks.huggingface._folder import Folder
from hotdesk.frameworks.huggingface._model import Model
from hotdesk.worker import spec
from hotdesk.worker.errors import UserError, warn

# Where Inference Endpoints puts the model, and where its container looks by default.
_CONTAINER_FOLDERS = "/repository", "/opt/huggingface/model"


def find(target: spec.Target) -> tuple[str, Folder | Model]:
    """Also returns the name that the app has by default."""
    arguments, route_prefix = dict(target.arguments), target.route_prefix or "/"
    path, hub_name = _locate(target.text)
    if hub_name:
        revision = arguments.pop("revision", None) or os.environ.get("HF_REVISION")
        path = _hub.download(hub_name, revision and str(revision))
    folder = _folder.find(path, route_prefix=route_prefix)
    name = os.path.basename(hub_name or (folder.path if folder else os.path.abspath(path)))

    if folder and hub_name and not _model.trusts_remote_code():
        warn(
            f"ignoring the {folder.file_name} of {hub_name}, which is code from the Hub. "
            "To run it, set HF_TRUST_REMOTE_CODE=1"
        )
    elif folder and arguments:
        raise UserError(
            f"a handler takes no arguments, but got {next(iter(arguments))}=... "
            "Pass settings to it in environment variables"
        )
    elif folder:
        return name, folder

    if not _model.is_in(path):
        raise UserError(
            f"there is no handler.py in {os.path.abspath(path)}, and no model's config.json. Name "
            "the folder that has one, a Ray Serve YAML file, or module:attribute"
        )
    return name, _model.describe(os.path.abspath(path), arguments, route_prefix=route_prefix)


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
