"""Packages that an app asks for and the user's environment lacks, installed beside it.

A layer is a folder in the cache that goes before the user's packages on PYTHONPATH. Being only
variables, it is part of an app's template, and is in force before anything has been imported.
"""

import functools
import glob
import os
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass, field

from hotdesk.worker import _uv, cache, importing, requirements
from hotdesk.worker.errors import UserError, note, warn

_NAMES_SHOWN_MAX = 8
_LOCAL_FILES_MAX = 20_000
_NOT_SOURCE = "__pycache__", "build", ".egg-info"
# For an app that can start without the index. uv would wait two minutes for a silent one.
_IMPATIENCE = {"UV_HTTP_RETRIES": "1", "UV_HTTP_TIMEOUT": "10"}


@dataclass(frozen=True, kw_only=True)
class Wanted:
    lines: list[requirements.Line]
    source: str  # Where the user wrote them.
    folder: str  # Where relative paths start.
    options: list[str] = field(default_factory=list)  # For `uv pip install`.
    env: dict[str, str] = field(default_factory=dict)  # For the installer and for builds.
    provided: list[str] = field(default_factory=list)  # Packages that hotdesk stands in for.
    is_for_pip: bool = True  # Whether indexes are searched as pip does it.


def for_file(path: str) -> dict[str, str]:
    """The variables of an app with this requirements.txt."""
    path = os.path.abspath(path)
    folder = os.path.dirname(path)
    lines = requirements.parse_file(path)
    return variables(add(Wanted(lines=lines, source=path, folder=folder), []), {})


def add(wanted: Wanted, below: list[str]) -> list[str]:
    """The layers `below`, with one before them if they and the user's packages do not suffice."""
    path = [*below, *_users_path()]
    provided = ["hotdesk", *wanted.provided]
    short = requirements.compare(wanted.lines, path=path, folder=wanted.folder, provided=provided)
    if not short.missing and not short.unlike:
        return below
    key = cache.key_of(
        [sys.implementation.cache_tag, sysconfig.get_platform(), sys.executable],
        [[line.text for line in wanted.lines], wanted.options, provided, wanted.is_for_pip],
        [_installed_in(path), below, [list(_stamps(each)) for each in short.paths]],
    )
    try:
        build = functools.partial(_build, wanted, short, path, provided)
        layer = cache.find("layers", key)
        if layer is None and not _may_install():
            raise UserError(_not_installed(wanted, short) if short.missing else "")
        layer = layer or cache.provide("layers", key, wanted.source, build)
    except UserError as error:
        if short.missing:
            raise
        # Pins are often older than what the code needs, and may have no wheel for this Python.
        for complaint in filter(None, [str(error), *short.unlike]):
            warn(complaint)
        return below
    return [layer, *below] if _installed_in([layer]) else below


def variables(layers: list[str], env: dict[str, str]) -> dict[str, str]:
    """`env` with what puts the layers in force."""
    if not layers:
        return env
    programs = [os.path.join(layer, "bin") for layer in layers]

    def before(folders: list[str], name: str, default: str) -> str:
        rest = env.get(name, os.environ.get(name, default)).split(os.pathsep)
        return os.pathsep.join(folders + [each for each in rest if each and not cache.holds(each)])

    return {
        **env,
        "PYTHONPATH": before(layers, "PYTHONPATH", ""),
        "PATH": before(programs, "PATH", os.defpath),
    }


def _may_install() -> bool:
    return os.environ.get("HOTDESK_INSTALL", "").lower() not in ("0", "false", "no", "off")


def _users_path() -> list[str]:
    """The same in the reader as in a template, which has layers and the app's folders too."""
    folders = (folder for folder in sys.path if folder not in importing.users_folders)
    return [folder for folder in folders if folder and not cache.holds(folder)]


def _installed_in(path: list[str]) -> list[str]:
    """Names with versions."""
    return [name for folder in path for name in sorted(glob.glob("*.*-info", root_dir=folder))]


def _stamps(path: str) -> Iterator[tuple[str, int, int]]:
    """What changes when a local wheel or project does."""
    for count, each in enumerate(_files_under(path)):
        if count == _LOCAL_FILES_MAX:
            return
        if os.path.isfile(each):
            status = os.stat(each)
            yield each, status.st_size, status.st_mtime_ns


def _files_under(path: str) -> Iterator[str]:
    yield path
    for parent, folders, names in os.walk(path):
        sources = (name for name in folders if name[0] != "." and not name.endswith(_NOT_SOURCE))
        folders[:] = sorted(name for name in sources if not cache.holds(f"{parent}/{name}/"))
        yield from (os.path.join(parent, name) for name in sorted(names))


def _listed(names: list[str]) -> str:
    names = list(dict.fromkeys(names))
    more = len(names) - _NAMES_SHOWN_MAX
    return ", ".join(names[:_NAMES_SHOWN_MAX]) + (f" and {more} more" if more > 0 else "")


def _not_installed(wanted: Wanted, short: requirements.Shortfall) -> str:
    return (
        f"{wanted.source} asks for {_listed(short.missing)}, which "
        f"{'are' if short.missing[1:] else 'is'} not installed. With HOTDESK_INSTALL=1, which is "
        "the default for `hotdesk run`, hotdesk installs what is missing into its cache"
    )


def _build(
    wanted: Wanted, short: requirements.Shortfall, path: list[str], provided: list[str], layer: str
) -> None:
    what = _listed(short.missing) or "other versions of packages"
    note(f"installing {what} for {wanted.source}. Your own environment is not changed")
    env = wanted.env
    if not short.missing:
        note(f"{short.unlike[0]}. HOTDESK_INSTALL=0 keeps to what is installed")
        env = {**_IMPATIENCE, **os.environ, **env}
    installer = _uv.Installer(layer, wanted.folder, env, is_for_pip=wanted.is_for_pip)
    lines = [line.text for line in wanted.lines]
    if failure := installer.install(lines, wanted.options, present=path, provided=provided):
        sequel = "Correct the requirement, or install it where hotdesk is"
        raise UserError(
            f"cannot install {what} for {wanted.source}:\n\n{failure}\n\n"
            + (sequel if short.missing else "Going on with the versions that are installed")
        )
