"""Tells libraries, which a template may import, from the code that each replica runs for itself."""

import functools
import importlib.util
import os
import sys
import sysconfig
from collections.abc import Iterable

from hotdesk.base import importing, origins

# These draw entropy, read the pid or register exit handlers as they are imported, for ends that a
# fork does not upset. That goes for what they import, too. The audit still applies to them.
_WELL_KNOWN = frozenset(
    """
    hotdesk ray bentoml _bentoml_sdk _bentoml_impl fastapi starlette pydantic anyio uvicorn
    aiohttp certifi joblib psutil
    httpx requests urllib3 filelock tqdm PIL cv2 matplotlib numpy pandas scipy sklearn sympy
    torch torchaudio torchvision triton jax keras tensorflow onnxruntime accelerate diffusers
    huggingface_hub peft safetensors sentence_transformers tokenizers transformers
    """.split()  # noqa: SIM905
)

_first_path = list(sys.path)  # This module is imported before any of the user's.
_left: set[str] = set()
_verdicts: dict[str, bool] = {}  # For packages that have been imported.
_sought: set[str] = set()


def exclude(names: Iterable[str]) -> None:
    """From now on these libraries, whose imports cannot be shared, count as the user's code."""
    _left.update(names)


def is_excluded(name: str) -> bool:
    return any(f"{name}.".startswith(f"{left}.") for left in _left)


def is_standard(name: str) -> bool:
    return name.partition(".")[0] in sys.stdlib_module_names


def is_well_known(name: str) -> bool:
    return name.partition(".")[0] in _WELL_KNOWN


def is_trusted(name: str) -> bool:
    return is_standard(name) or is_well_known(name)


def is_preloadable(name: str) -> bool:
    """Also true of a module that does not exist, whose import does nothing."""
    package = name.partition(".")[0]
    if package in importing.users_packages or (_left and is_excluded(name)):
        return False
    if package in _sought:  # A finder is importing it while it looks.
        return True
    if (verdict := _verdicts.get(package)) is None:
        verdict = all(map(_is_installed, _places(package)))
        if package in sys.modules:
            _verdicts[package] = verdict
    return verdict


def is_missing(package: str) -> bool:
    return not (package in _sought or is_standard(package) or _places(package))


def folders() -> list[str]:
    """Those of installed packages."""
    return [folder for folder in _package_folders() if folder not in importing.users_folders]


@functools.cache
def _package_folders() -> list[str]:
    return [os.path.abspath(folder) for folder in _first_path if _has_installed_packages(folder)]


@functools.cache
def _own_folders() -> list[str]:
    standard = sysconfig.get_path("stdlib"), sysconfig.get_config_var("DESTSHARED")
    return [*filter(None, standard), origins.OURS]


def _is_installed(place: str) -> bool:
    """The innermost folder decides: an app's may hold a virtual environment, or be in one."""

    def depth(among: Iterable[str]) -> int:
        return max(
            (len(each) for each in among if place.startswith(os.path.join(each, ""))), default=0
        )

    return depth([*folders(), *_own_folders()]) > depth(importing.users_folders)


def _has_installed_packages(folder: str) -> bool:
    try:
        return any(name.endswith(".dist-info") for name in os.listdir(folder))
    except OSError:
        return False


def _places(package: str) -> list[str]:
    _sought.add(package)
    try:
        found = importlib.util.find_spec(package)
    except (ImportError, ValueError):  # Made by hand, so from no folder of libraries.
        return [""]
    finally:
        _sought.discard(package)
    if found and found.has_location:
        return [os.path.abspath(str(found.origin))]
    return [*map(os.path.abspath, found.submodule_search_locations or ())] if found else []
