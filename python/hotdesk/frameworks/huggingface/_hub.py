"""Downloads a model from the Hub into the Hub's usual cache."""

import glob
import os
from pathlib import Path
from typing import Any

from hotdesk.base.errors import UserError
from hotdesk.frameworks.huggingface.common import _container

# Files not to download: repositories often repeat the weights in formats that torch does not need.
_OTHER_FORMATS = [
    *("*.onnx", "*.onnx_data", "onnx/*", "openvino/*", "coreml/*", "*.mlmodel", "*.gguf"),
    *("*.h5", "*.tflite", "*.msgpack", "*.ot", "original/*", "*.fp16.*", "*.non_ema.*"),
]
_PICKLED_WEIGHTS = ["*.bin", "*.pt", "*.pth", "*.ckpt"]
_PARTS_WITHOUT_WEIGHTS = "_Pooling", "_Normalize"


def download(name: str, revision: str | None, *, is_whole: bool = False) -> str:
    """Returns the model's folder, which is named after the commit.

    With no network, the cached copy of the revision is used. `is_whole` fetches every file, since a
    handler may read any of them.
    """
    with _container.naming_missing_packages():
        from huggingface_hub import snapshot_download

    def fetch(**patterns: Any) -> str:
        token = os.environ.get("HF_HUB_TOKEN") or None  # HF_TOKEN's name on Inference Endpoints.
        return str(snapshot_download(name, revision=revision, token=token, **patterns))

    try:
        if is_whole:
            return fetch()
        folder = fetch(ignore_patterns=_OTHER_FORMATS + _PICKLED_WEIGHTS)
        if missing := _pickles_needed(Path(folder)):
            folder = fetch(ignore_patterns=_OTHER_FORMATS, allow_patterns=missing)
    except (OSError, ValueError) as error:
        wanted = f"revision {revision!r} of {name!r}" if revision else repr(name)
        raise UserError(
            f"cannot get {wanted} from the Hugging Face Hub: {str(error).strip()}\n\nCheck the "
            "name and the network, set HF_TOKEN if the model is private or gated, or name a folder "
            "that has it"
        ) from None
    return folder


def _pickles_needed(folder: Path) -> list[str]:
    """Returns patterns for the pickled weights of each part of a model that has no safetensors."""
    if not any(folder.rglob("*.safetensors")):
        return _PICKLED_WEIGHTS
    parts = [config.parent for config in folder.glob("*/config.json")]
    parts = [part for part in parts if not part.name.endswith(_PARTS_WITHOUT_WEIGHTS)]
    lacking = [glob.escape(part.name) for part in parts if not any(part.glob("*.safetensors"))]
    return [f"{part}/{pattern}" for part in lacking for pattern in _PICKLED_WEIGHTS]
