"""Provides what handlers expect of Hugging Face's container: its logging and its packages."""

import importlib.machinery
import importlib.util
import logging
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from hotdesk.base.errors import UserError, explain

_TOOLKIT = "huggingface_inference_toolkit"

# Modules preinstalled in Hugging Face's container, which a requirements.txt therefore seldom lists.
_PACKAGES = {
    *("PIL", "accelerate", "diffusers", "einops", "huggingface_hub", "librosa", "numpy", "pandas"),
    *("peft", "requests", "sentence_transformers", "sklearn", "torch", "torchaudio", "torchvision"),
    "transformers",
}
_PIP_NAMES = {
    "PIL": "pillow",
    "sentence_transformers": "sentence-transformers",
    "sklearn": "scikit-learn",
}


def provide_logging() -> None:
    """Shows INFO records, and makes `huggingface_inference_toolkit.logging.logger` importable."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(name)s %(message)s")
    # Quiet the Hub's HTTP client, which at INFO logs each request of a download.
    for client in "httpx", "httpx2":
        logging.getLogger(client).setLevel(logging.WARNING)

    if importlib.util.find_spec(_TOOLKIT):
        return
    package, module = (
        importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None, is_package=True))
        for name in (_TOOLKIT, f"{_TOOLKIT}.logging")
    )
    vars(package)["logging"] = module
    vars(module)["logger"] = logging.getLogger(_TOOLKIT)
    sys.modules.update({package.__name__: package, module.__name__: module})


@contextmanager
def naming_missing_packages() -> Iterator[None]:
    """Adds the pip command to a failed import of a package that Hugging Face preinstalls."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in _PACKAGES:
            raise
        package = _PIP_NAMES.get(error.name, error.name)
        raise UserError(
            f"{explain(error)}\n\nHugging Face's container has {package}, but this environment "
            f"does not. Run:\n\n    {shlex.quote(sys.executable)} -m pip install {package}"
        ) from None
