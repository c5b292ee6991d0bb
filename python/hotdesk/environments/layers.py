"""Installs the packages that an app asks for and the user's environment lacks, into a layer.

A layer is a folder in the cache that goes before the user's packages on PYTHONPATH. It takes effect
through the environment of the app's template, and so before anything has been imported.
"""

import functools
import glob
import hashlib
import itertools
import os
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from hotdesk.base import importing, urls
from hotdesk.base.errors import UserError, note
from hotdesk.environments import _uv, cache, requirements
from hotdesk.environments.requirements import Shortfall, Wanted

_NAMES_SHOWN_MAX = 8
_LOCAL_FILES_MAX = 20_000
_NOT_SOURCE = "__pycache__", "build", ".egg-info"
_COMPARED_BYTES_MAX = 1 << 20  # Larger files are compared by size and mtime, not by hash.


def for_file(path: str) -> dict[str, str]:
    """Installs a requirements.txt if need be, and returns the app's PYTHONPATH and PATH, if new."""
    folder, name = os.path.split(path := os.path.abspath(path))
    listing = requirements.parse([f"-r {name}"], where=path, folder=folder, names={})
    return variables(add(Wanted(listing=listing, source=path, folder=folder), []), {})


def add(wanted: Wanted, below: list[str]) -> list[str]:
    """Returns the package folders `below`, with a new one in front if `wanted` is not yet met."""
    path, listing = [*below, *_users_path()], wanted.listing
    provided = ["hotdesk", *wanted.provided]
    short = Shortfall(listing.lines, path=path, folder=wanted.folder, provided=provided)
    if not (short.missing or short.mismatched):
        return below
    local = *short.paths, *listing.links
    key = cache.key_of(
        [sys.implementation.cache_tag, sysconfig.get_platform(), sys.executable],
        [list(_key_lines(wanted)), wanted.options, provided, wanted.is_for_pip],
        [_installed_in(path), below, [list(_stamps(each)) for each in local]],
    )
    if (layer := cache.find("layers", key)) is None:
        if os.environ.get("HOTDESK_INSTALL", "").lower() in ("0", "false", "no", "off"):
            raise _not_installed(wanted, short)
        build = functools.partial(_build, wanted, short, path)
        layer = cache.provide("layers", key, wanted.source, build)
    return [layer, *below] if _installed_in([layer]) else below


def variables(layers: list[str], env: dict[str, str]) -> dict[str, str]:
    """Returns `env` with the package folders `layers` first on PYTHONPATH and PATH."""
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


def _key_lines(wanted: Wanted) -> Iterator[str]:
    """Yields the cache key's lines. `${NAME}` in a package's URL counts, unless it is a secret."""
    names = {**os.environ, **wanted.env}
    for line in wanted.listing.lines:
        yield f"{line.is_constraint} {line.text}"
        if "${" in line.text and not line.text.startswith(("--", "-i", "-f")):
            yield urls.without_secrets(requirements.expand(line.text, names))


def _users_path() -> list[str]:
    """Returns `sys.path` less layers and the app's folders, so the reader and templates agree."""
    folders = (folder for folder in sys.path if folder not in importing.users_folders)
    return [folder for folder in folders if folder and not cache.holds(folder)]


def _installed_in(path: list[str]) -> list[str]:
    """Returns the names of the metadata folders, which have each package's name and version."""
    return [name for folder in path for name in sorted(glob.glob("*.*-info", root_dir=folder))]


def _stamps(path: str) -> Iterator[tuple[str, int, int | str]]:
    """Yields the path, size, and hash or date of each file of a local wheel or project."""
    for each in itertools.islice(_files_under(path), _LOCAL_FILES_MAX):
        if os.path.isfile(each):
            status = os.stat(each)
            if status.st_size > _COMPARED_BYTES_MAX or not os.access(each, os.R_OK):
                yield each, status.st_size, status.st_mtime_ns
            else:  # Hash it, since some builds give every file the same date.
                yield each, status.st_size, hashlib.sha256(Path(each).read_bytes()).hexdigest()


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


def _not_installed(wanted: Wanted, short: Shortfall) -> UserError:
    problems = short.mismatched[:_NAMES_SHOWN_MAX]
    if short.missing:
        verb = "are" if short.missing[1:] else "is"
        missing = f"{wanted.source} asks for {_listed(short.missing)}, which {verb} not installed"
        problems.insert(0, missing)
    return UserError(
        f"{'. '.join(problems)}. With HOTDESK_INSTALL=1, which is the default for `hotdesk run`, "
        "hotdesk installs what is asked for into its cache"
    )


def _build(wanted: Wanted, short: Shortfall, path: list[str], layer: str) -> None:
    what = _listed(short.missing) or "other versions of packages"
    note(f"installing {what} for {wanted.source}. Your own environment is not changed")
    if failure := _uv.install(wanted, Path(layer), projects=short.projects, present=path):
        remedy = "Correct the requirement, or install it where hotdesk is"
        if short.mismatched:
            first = short.mismatched[0]
            remedy = f"{first}. {remedy}. To use the copy that you have, list only its name"
        raise UserError(f"cannot install {what} for {wanted.source}:\n\n{failure}\n\n{remedy}")
    if names := _installed_in([layer]):
        note(f"installed {', '.join(name.removesuffix('.dist-info') for name in names)}")
