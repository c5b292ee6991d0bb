"""What handlers take for granted, because Hugging Face's container provides it."""

import importlib.machinery
import importlib.util
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from hotdesk.base.errors import UserError, explain

_TOOLKIT = "huggingface_inference_toolkit"

# The container's packages, which a requirements.txt therefore seldom lists, by their import name.
_PACKAGES = {
    "PIL": "pillow",
    "accelerate": "accelerate",
    "diffusers": "diffusers",
    "einops": "einops",
    "huggingface_hub": "huggingface_hub",
    "librosa": "librosa",
    "numpy": "numpy",
    "orjson": "orjson",
    "pandas": "pandas",
    "peft": "peft",
    "requests": "requests",
    "sentence_transformers": "sentence-transformers",
    "sklearn": "scikit-learn",
    "torch": "torch",
    "torchaudio": "torchaudio",
    "torchvision": "torchvision",
    "transformers": "transformers",
}


def provide_logging() -> None:
    """Shows INFO records, and makes `huggingface_inference_toolkit.logging.logger` importable."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(name)s %(message)s")
    # At that level the Hub's client would report each request that a download makes.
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
    """Adds the install command to a failed import of one of the container's packages."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in _PACKAGES:
            raise
        from hotdesk.environments.requirements import install_command

        package = _PACKAGES[error.name]
        raise UserError(
            f"{explain(error)}\n\nHugging Face's container has {package}, but this environment "
            f"does not. Run:\n\n    {install_command(package)}"
        ) from None
