"""Checks pip requirements against the user's environment. Installs nothing.

A missing package is an error that gives the command to install it. Another version than the one
asked for is only a warning, because pins are usually older than what the code needs.
"""

import codecs
import contextlib
import importlib.util
import json
import os
import re
import shlex
import sys
from collections.abc import Iterable, Iterator
from importlib import metadata
from urllib.parse import unquote, urlsplit

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion

from hotdesk.worker.errors import UserError, warn

FILE_BYTES_MAX = 4 << 20
INCLUDE_DEPTH_MAX = 16

_INCLUDES = "-r", "--requirement"
_COMMENT = re.compile(r"(^|\s)#.*")
_OPTION = re.compile(r"(--[\w-]+|-\w)[\s=]*(.*)")
_TRAILING_OPTIONS = re.compile(r"\s+(--[a-z]|-C).*")  # --hash and its like.
_ARCHIVE = re.compile(r"(-\d.*)?\.(whl|zip|tgz|tar|tar\.\w+)$|\.git$")
_LOCATION = re.compile(r"[\w+]+://|file:|[./~$]|[\w.-]+/|[^\s@]+\.(whl|zip|tar\.gz)$")


def require(lines: Iterable[str], *, source: str) -> None:
    """Checks `lines` in the syntax of requirements.txt. `source` says where the user wrote them."""
    missing: list[str] = []
    arguments: list[str] = []
    for _, line in _logical_lines(lines):
        absent = _absent(line, where=source, folder="", depth=0)
        missing += absent
        # Options such as --extra-index-url say where the missing ones are to be found.
        if option := _OPTION.match(line):
            arguments += filter(None, option.groups())
        elif absent:
            arguments.append(_TRAILING_OPTIONS.sub("", line))
    _refuse_if_any(missing, source, arguments)


def require_file(path: str) -> None:
    """Checks a requirements.txt."""
    _refuse_if_any(_absent_from_file(path, depth=0), path, ["-r", os.path.abspath(path)])


def read_lines(path: str, depth: int = 0) -> list[str]:
    """A requirements.txt as lines for `require`, with the files that it includes written out."""
    _check_depth(path, depth)
    lines = []
    for _, line in _logical_lines(_read_text(path).splitlines()):
        option = _OPTION.match(line)
        if option and option[1] in _INCLUDES and "://" not in line:
            included = os.path.join(os.path.dirname(path), option[2].strip("\"'"))
            lines += read_lines(included, depth + 1)
        else:
            lines.append(line)
    return lines


def install_command(*arguments: str) -> str:
    """A shell command that installs into the environment of this interpreter."""
    if importlib.util.find_spec("pip"):
        return shlex.join([sys.executable, "-m", "pip", "install", *arguments])
    return shlex.join(["uv", "pip", "install", "--python", sys.executable, *arguments])


def _refuse_if_any(missing: list[str], source: str, arguments: list[str]) -> None:
    if names := list(dict.fromkeys(missing)):
        raise UserError(
            f"{source} asks for {', '.join(names)}, which {'are' if names[1:] else 'is'} not "
            f"installed. Run:\n\n    {install_command(*arguments)}"
        )


def _read_text(path: str) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(FILE_BYTES_MAX + 1)
    except OSError as error:
        raise UserError(f"cannot read the requirements in {path}: {error.strerror}") from None
    if len(data) > FILE_BYTES_MAX:
        raise UserError(f"{path} is over {FILE_BYTES_MAX >> 20} MiB, the limit for requirements")
    # `pip freeze > requirements.txt` writes UTF-16 in Windows PowerShell.
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if wide else "utf-8", errors="replace")


def _logical_lines(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Joins continued lines and drops comments. Each comes with the number of its last line."""
    pending = ""
    # The empty line at the end closes a last line that ends in a backslash.
    for number, raw in enumerate([*lines, ""], 1):
        line = pending + _COMMENT.sub("", raw.lstrip("\ufeff")).rstrip()
        pending = line[:-1] if line.endswith("\\") else ""
        if line and not line.endswith("\\"):
            yield number, " ".join(line.split())


def _check_depth(path: str, depth: int) -> None:
    if depth > INCLUDE_DEPTH_MAX:
        raise UserError(f"{path} includes itself, or is over {INCLUDE_DEPTH_MAX} includes deep")


def _absent_from_file(path: str, depth: int) -> list[str]:
    _check_depth(path, depth)
    return [
        name
        for number, line in _logical_lines(_read_text(path).splitlines())
        for name in _absent(line, f"{path}:{number}", os.path.dirname(path), depth)
    ]


def _absent(line: str, where: str, folder: str, depth: int) -> list[str]:
    """The names of what one line asks for and the environment lacks."""
    if option := _OPTION.match(line):
        flag, line = option[1], option[2].strip("\"'")
        if flag in _INCLUDES:
            if "://" not in line:
                return _absent_from_file(os.path.join(folder, line), depth + 1)
            warn(f"{where}: the requirements at a URL are not checked")
        if flag not in ("-e", "--editable"):
            return []
    line = _TRAILING_OPTIONS.sub("", line)
    try:
        if not _LOCATION.match(line):
            return _absent_package(Requirement(line), where)
        location, _, marker = line.partition("; ")
        if marker and not _applies(Requirement(f"unnamed; {marker}")):
            return []
        return _absent_location(location.strip())
    except InvalidRequirement as error:
        reason = str(error).splitlines()[0]
        raise UserError(
            f"{where}: {line[:200]!r} is not a requirement ({reason}). "
            "Write one on each line, as in torch or torch==2.5.1"
        ) from None


def _applies(requirement: Requirement, extra: str = "") -> bool:
    return requirement.marker is None or requirement.marker.evaluate({"extra": extra})


def _installed(name: str) -> metadata.Distribution | None:
    try:
        return metadata.distribution(name)
    except metadata.PackageNotFoundError:
        return None


def _absent_package(requirement: Requirement, where: str) -> list[str]:
    if not _applies(requirement):
        return []
    if (found := _installed(requirement.name)) is None:
        return [requirement.name]
    wanted = requirement.specifier
    with contextlib.suppress(InvalidVersion):  # Distributions ship versions like 0.23ubuntu1.
        if wanted and not wanted.contains(found.version, prereleases=True):
            warn(f"{where} asks for {requirement.name}{wanted}, but {found.version} is installed")
    return [
        f"{needed.name} (for {requirement.name}[{extra}])"
        for extra in sorted(requirement.extras)
        for needed in map(Requirement, found.requires or [])
        if _applies(needed, extra) and not _applies(needed) and not _installed(needed.name)
    ]


def _absent_location(location: str) -> list[str]:
    """A bare URL or path names no package, so it is known by its last part."""
    egg = re.search(r"[#&]egg=([\w.-]+)", location)
    name = egg[1] if egg else _last_part(location)
    if name and _installed(name):
        return []
    # Installers record where a package came from, which finds one that has another name.
    for distribution in metadata.distributions():
        origin = json.loads(distribution.read_text("direct_url.json") or "{}").get("url")
        if origin and _last_part(origin) == _last_part(location):
            return []
    return [name or location]


def _last_part(location: str) -> str:
    """'diffusers' for git+https://host/team/diffusers.git@main, or ./diffusers-1.0.tar.gz."""
    if "://" in location:
        path = unquote(urlsplit(location).path).partition("@")[0].rstrip("/")
    else:
        path = os.path.abspath(location.partition("[")[0])
    return canonicalize_name(_ARCHIVE.sub("", os.path.basename(path)))
