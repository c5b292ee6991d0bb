"""Reads pip requirements, and compares them with what is installed. Installs nothing."""

import importlib.util
import json
import os
import re
import shlex
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion

from hotdesk.base import urls
from hotdesk.base.errors import UserError
from hotdesk.config import files

FILE_BYTES_MAX = 4 << 20
INCLUDE_DEPTH_MAX = 16
LINES_MAX = 100_000

_INCLUDES = "-r", "--requirement"
_CONSTRAINTS = "-c", "--constraint"
_EDITABLES = "-e", "--editable"
_LINKS = "-f", "--find-links"
_COMMENT = re.compile(r"(^|\s)#.*")
_OPTION = re.compile(r"(--[\w-]+|-\w)[\s=]*(.*)")
_TRAILING_OPTIONS = re.compile(r"\s+(--[a-z]|-C).*")  # --hash and its like.
_ARCHIVE = re.compile(r"(-\d.*)?\.(whl|zip|tgz|tar|tar\.\w+)$|\.git$")
_LOCATION = re.compile(r"[\w+]+://|file:|[./~$]|[\w.-]+/|[^\s@]+\.(whl|zip|tar\.gz)$")
_VARIABLE = re.compile(r"\$\{(\w+)\}")


@dataclass(frozen=True)
class Line:
    """One requirement or option, with no comment."""

    text: str
    where: str


@dataclass
class Shortfall:
    """How what is installed differs from what is asked for."""

    missing: list[str] = field(default_factory=list)  # Names.
    unlike: list[str] = field(default_factory=list)  # A sentence for each that is there, but other.
    paths: list[str] = field(default_factory=list)  # The local files and folders that are named.
    projects: list[str] = field(default_factory=list)  # Those of them that are built.


def parse(texts: Iterable[str], *, where: str, folder: str, names: dict[str, str]) -> list[Line]:
    """With the files that they include written out, and `${NAME}` replaced for each of `names`."""
    reader = _Reader(names)
    for _, text in _logical_lines(texts):
        reader.add(Line(text, where), folder, depth=0)
    return reader.lines


def parse_file(path: str) -> list[Line]:
    reader = _Reader({})
    reader.include(path, depth=1)
    return reader.lines


def compare(lines: list[Line], *, path: list[str], folder: str, provided: list[str]) -> Shortfall:
    """Looks for packages in the folders of `path`. Those in `provided` count as they are asked."""
    comparison = _Comparison(path, folder, provided)
    for line in lines:
        comparison.add(line)
    return comparison.shortfall


def expand(text: str, names: Mapping[str, str]) -> str:
    """As under pip, a `${NAME}` that has no value stays."""
    return _VARIABLE.sub(lambda found: names.get(found[1], found[0]), text)


def pins_excluding(lines: list[Line], name: str, version: str) -> Iterator[Line]:
    """The lines that ask for another version of this package."""
    for line in lines:
        asked = _named(line)
        if asked and canonicalize_name(asked.name) == name and not _allows(asked, version):
            yield line


def install_command(*arguments: str) -> str:
    """A shell command that installs into the environment of this interpreter."""
    if importlib.util.find_spec("pip"):
        return shlex.join([sys.executable, "-m", "pip", "install", *arguments])
    return shlex.join(["uv", "pip", "install", "--python", sys.executable, *arguments])


class _Reader:
    def __init__(self, names: dict[str, str]) -> None:
        self.lines: list[Line] = []
        self._names = names
        self._count = 0

    def add(self, line: Line, folder: str, depth: int) -> None:
        self._count += 1
        if self._count > LINES_MAX:
            raise UserError(f"{line.where}: this is over {LINES_MAX:,} lines of requirements")
        text = expand(line.text, self._names)
        if (option := _OPTION.match(text)) and "://" not in text:
            flag, path = option[1], os.path.join(folder, option[2].strip("\"'"))
            if flag in _INCLUDES:
                return self.include(path, depth + 1)
            if flag in _CONSTRAINTS or (flag in _LINKS and os.path.exists(path)):
                text = f"{flag} {path}"  # It is about to lose the file that it was relative to.
        self.lines.append(Line(text, line.where))

    def include(self, path: str, depth: int) -> None:
        if depth > INCLUDE_DEPTH_MAX:
            raise UserError(f"{path} includes itself, or is over {INCLUDE_DEPTH_MAX} includes deep")
        data = files.read_bounded(path, FILE_BYTES_MAX, kind="requirements", remedy="Split it")
        content = data.decode(files.encoding_of(data), errors="replace").rstrip("\x1a")
        for number, text in _logical_lines(content.splitlines()):
            self.add(Line(text, f"{path}:{number}"), os.path.dirname(path), depth)


def _logical_lines(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Joins continued lines and drops comments. Each comes with the number of its last line."""
    pending = ""
    # The empty line at the end closes a last line that ends in a backslash.
    for number, raw in enumerate([*lines, ""], 1):
        line = pending + _COMMENT.sub("", raw.lstrip("\ufeff")).rstrip()
        pending = line[:-1] if line.endswith("\\") else ""
        if line and not line.endswith("\\"):
            yield number, " ".join(line.split())


class _Comparison:
    def __init__(self, path: list[str], folder: str, provided: list[str]) -> None:
        self.shortfall = Shortfall()
        self._path, self._folder, self._provided = path, folder, provided

    def add(self, line: Line) -> None:
        text = line.text
        if option := _OPTION.match(text):
            flag, text = option[1], option[2].strip("\"'")
            if flag in _CONSTRAINTS and os.path.isfile(text):
                self._add_constraints(parse_file(text))
            elif flag in _INCLUDES + _CONSTRAINTS:
                self.shortfall.unlike.append(f"{line.where}: the file after {flag} is not checked")
            if flag in _CONSTRAINTS + _LINKS:
                self._note_path(text)
            if flag not in _EDITABLES:
                return
        text = _TRAILING_OPTIONS.sub("", text)
        try:
            if not _LOCATION.match(text):
                return self._add_package(Requirement(text), line.where)
            location, _, marker = text.partition("; ")
            if not marker or _applies(Requirement(f"unnamed; {marker}")):
                self._add_location(location.strip(), None, line.where, is_editable=bool(option))
        except InvalidRequirement as error:
            reason = str(error).splitlines()[0]
            raise UserError(
                f"{line.where}: {urls.without_secrets(text)[:200]!r} is not a requirement "
                f"({reason}). Write one on each line, as in torch or torch==2.5.1"
            ) from None

    def _add_constraints(self, lines: list[Line]) -> None:
        """They bind only the packages that are there."""
        for line in lines:
            if (requirement := _named(line)) and self._installed(requirement.name):
                self._add_package(requirement, line.where)

    def _installed(self, name: str) -> metadata.Distribution | None:
        return next(iter(metadata.distributions(name=name, path=self._path)), None)

    def _add_package(self, requirement: Requirement, where: str) -> None:
        name, wanted = requirement.name, requirement.specifier
        if not _applies(requirement) or canonicalize_name(name) in self._provided:
            return
        if requirement.url:
            return self._add_location(requirement.url, name, where)
        if (found := self._installed(name)) is None:
            return self.shortfall.missing.append(name)
        if not _allows(requirement, found.version):
            self.shortfall.unlike.append(
                f"{where} asks for {name}{wanted}, but {found.version} is installed"
            )
        self.shortfall.missing += [
            f"{needed.name} (for {name}[{extra}])"
            for extra in sorted(requirement.extras)
            for needed in map(Requirement, found.requires or [])
            if _applies(needed, extra) and not _applies(needed) and not self._has(needed)
        ]

    def _has(self, requirement: Requirement) -> bool:
        found = self._installed(requirement.name)
        return found is not None and _allows(requirement, found.version)

    def _note_path(self, location: str) -> str | None:
        if "://" in location and not location.startswith("file:"):
            return None
        path = unquote(urlsplit(location).path) if location.startswith("file:") else location
        path = os.path.expanduser(re.sub(r"\[[\w, -]*\]$", "", path))
        self.shortfall.paths.append(os.path.normpath(os.path.join(self._folder, path)))
        return self.shortfall.paths[-1]

    def _add_location(
        self, location: str, name: str | None, where: str, *, is_editable: bool = False
    ) -> None:
        """A bare URL or path names no package, so it is known by its last part."""
        egg = re.search(r"[#&]egg=([\w.-]+)", location)
        path = self._note_path(location)
        if path and os.path.isdir(path) and not is_editable:
            self.shortfall.projects.append(path)
        url = Path(path).as_uri() if path else location.partition("#")[0]
        name = canonicalize_name(name or (egg[1] if egg else _last_part(url)))
        origins = [_origin(each) for each in metadata.distributions(path=self._path)]
        if name in self._provided or url in origins:
            return
        if (name and self._installed(name)) or _last_part(url) in map(_last_part, origins):
            self.shortfall.unlike.append(f"{where} asks for another copy of {name} than is there")
        else:
            self.shortfall.missing.append(name or "a package by its URL")


def _named(line: Line) -> Requirement | None:
    """None for an option, a bare path or URL, and a line for another platform."""
    try:
        requirement = Requirement(_TRAILING_OPTIONS.sub("", line.text))
    except InvalidRequirement:
        return None
    return requirement if _applies(requirement) else None


def _allows(requirement: Requirement, version: str) -> bool:
    wanted = requirement.specifier
    try:
        return not wanted or wanted.contains(version, prereleases=True)
    except InvalidVersion:  # Distributions ship versions like 0.23ubuntu1.
        return False


def _applies(requirement: Requirement, extra: str = "") -> bool:
    return requirement.marker is None or requirement.marker.evaluate({"extra": extra})


def _origin(distribution: metadata.Distribution) -> str:
    """Where its installer says that it came from, spelt as a requirement; "-" for an index."""
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    url: str = origin.get("url", "-")
    if checkout := origin.get("vcs_info"):
        revision = checkout.get("requested_revision")
        return f"{checkout['vcs']}+{url}" + (f"@{revision}" if revision else "")
    return url


def _last_part(url: str) -> str:
    """'diffusers' for git+https://host/team/diffusers.git@main, or .../diffusers-1.0.tar.gz."""
    path = unquote(urlsplit(url).path).partition("@")[0].rstrip("/")
    return canonicalize_name(_ARCHIVE.sub("", os.path.basename(path)))
