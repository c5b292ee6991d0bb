"""Tells libraries, which a template may import, from the code that each replica runs for itself."""

import contextlib
import functools
import importlib.util
import os
import sys
import sysconfig
from collections.abc import Iterable

from hotdesk.base import importing, origins

# Libraries trusted in a template: on import they draw entropy, read the pid or add exit handlers,
# but fork safely, as do the modules that they import. The audit before a fork still applies.
_WELL_KNOWN = frozenset(
    """
    hotdesk ray bentoml _bentoml_sdk _bentoml_impl fastapi starlette pydantic anyio uvicorn
    aiohttp certifi joblib psutil
    httpx requests urllib3 filelock tqdm PIL cv2 matplotlib numpy pandas scipy sklearn sympy
    torch torchaudio torchvision triton jax keras tensorflow onnxruntime accelerate diffusers
    huggingface_hub peft safetensors sentence_transformers tokenizers transformers
    """.split()  # noqa: SIM905
)

_initial_path = list(sys.path)  # This module is imported before any of the user's.
_excluded: set[str] = set()
_installed: dict[str, bool] = {}  # Whether each imported package is an installed one.
_being_found: set[str] = set()  # Packages that `_locations` is looking up.


def exclude(names: Iterable[str]) -> None:
    """Treats these libraries as the user's code from now on: their imports cannot be shared."""
    _excluded.update(names)


def is_excluded(name: str) -> bool:
    return any(f"{name}.".startswith(f"{each}.") for each in _excluded)


def is_standard(name: str) -> bool:
    return name.partition(".")[0] in sys.stdlib_module_names


def is_well_known(name: str) -> bool:
    return name.partition(".")[0] in _WELL_KNOWN


def is_trusted(name: str) -> bool:
    return is_standard(name) or is_well_known(name)


def is_preloadable(name: str) -> bool:
    """Whether a template may import the module. True of an absent one, which runs no code."""
    package = name.partition(".")[0]
    if package in importing.users_packages or (_excluded and is_excluded(name)):
        return False
    if package in _being_found:  # An import hook re-entered us from `_locations`.
        return True
    if (is_installed := _installed.get(package)) is None:
        is_installed = all(map(_is_installed, _locations(package)))
        if package in sys.modules:
            _installed[package] = is_installed
    return is_installed


def is_missing(package: str) -> bool:
    return not (package in _being_found or is_standard(package) or _locations(package))


def folders() -> list[str]:
    """Returns the folders on `sys.path` that hold installed packages."""
    return [folder for folder in _package_folders() if folder not in importing.users_folders]


@functools.cache
def _package_folders() -> list[str]:
    found = []
    for folder in _initial_path:
        with contextlib.suppress(OSError):
            if any(name.endswith(".dist-info") for name in os.listdir(folder)):
                found.append(os.path.abspath(folder))
    return found


@functools.cache
def _own_folders() -> list[str]:
    standard = sysconfig.get_path("stdlib"), sysconfig.get_config_var("DESTSHARED")
    return [*filter(None, standard), origins.OURS]


def _is_installed(location: str) -> bool:
    """Whether a path is a library's. The innermost folder decides, as app and venv may nest."""

    def depth(among: Iterable[str]) -> int:
        return max(
            (len(each) for each in among if location.startswith(os.path.join(each, ""))), default=0
        )

    return depth([*folders(), *_own_folders()]) > depth(importing.users_folders)


def _locations(package: str) -> list[str]:
    _being_found.add(package)
    try:
        found = importlib.util.find_spec(package)
    except (ImportError, ValueError):  # A module made by hand, which is in no library folder.
        return [""]
    finally:
        _being_found.discard(package)
    if found and found.has_location:
        return [os.path.abspath(str(found.origin))]
    return [*map(os.path.abspath, found.submodule_search_locations or ())] if found else []
