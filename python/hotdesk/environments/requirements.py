"""Compares pip requirements with what is installed, so that a start which lacks nothing skips uv.

uv gets the requirements as the user gave them, and reads the files itself. What is read here serves
only that comparison and the cache key. A file that cannot be read here is left to uv to check.
"""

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

from hotdesk.base import files, urls
from hotdesk.base.errors import UserError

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
    is_constraint: bool = False


@dataclass
class Listing:
    """What an app asks for."""

    given: list[str]  # The lines for uv, in which a file is `-r PATH`.
    lines: list[Line] = field(default_factory=list)  # The same, and those of the included files.
    unread: list[str] = field(default_factory=list)  # Included URLs, and files that are not UTF-8.
    links: list[str] = field(default_factory=list)  # The local folders of --find-links.


@dataclass
class Shortfall:
    """How what is installed differs from what is asked for."""

    missing: list[str] = field(default_factory=list)  # Package names.
    mismatched: list[str] = field(default_factory=list)  # A sentence for each wrong version or URL.
    paths: list[str] = field(default_factory=list)  # The local wheels and projects that are named.
    projects: list[str] = field(default_factory=list)  # The paths that uv must build.


def parse(texts: Iterable[str], *, where: str, folder: str, names: dict[str, str]) -> Listing:
    """Follows includes, which start from `folder`, and replaces `${NAME}` for each of `names`."""
    listing = Listing([expand(text, names) for _, text in _logical_lines(texts)])

    def add(line: Line, folder: str, depth: int) -> None:
        listing.lines.append(line)
        if len(listing.lines) > LINES_MAX:
            raise UserError(f"{line.where}: this is over {LINES_MAX:,} lines of requirements")
        flag, value = _split_option(line.text)
        path = value if "://" in value else os.path.join(folder, value)
        if flag in _LINKS and os.path.exists(path):
            listing.links.append(path)
        if flag not in _INCLUDES + _CONSTRAINTS:
            return
        if depth == INCLUDE_DEPTH_MAX:
            raise UserError(f"{path} includes itself, or is over {INCLUDE_DEPTH_MAX} includes deep")
        if (content := _read(path)) is None:
            return listing.unread.append(path)
        is_constraint = line.is_constraint or flag in _CONSTRAINTS
        for number, text in _logical_lines(content.splitlines()):
            included = Line(expand(text, names), f"{path}:{number}", is_constraint)
            add(included, os.path.dirname(path), depth + 1)

    for text in listing.given:
        add(Line(text, where), folder, 0)
    return listing


def parse_file(path: str) -> Listing:
    folder, name = os.path.split(path)
    return parse([f"-r {name}"], where=path, folder=folder, names={})


def compare(lines: list[Line], *, path: list[str], folder: str, provided: list[str]) -> Shortfall:
    """Looks for packages in the folders of `path`. Those in `provided` count as installed."""
    comparison = _Comparison(path, folder, provided)
    for line in lines:
        comparison.add(line)
    return comparison.shortfall


def expand(text: str, names: Mapping[str, str]) -> str:
    """Replaces each `${NAME}`. As under pip, a name that has no value stays."""
    return _VARIABLE.sub(lambda found: names.get(found[1], found[0]), text)


def pins_excluding(lines: list[Line], name: str, version: str) -> Iterator[Line]:
    """Yields the lines that ask for another version of this package."""
    for line in lines:
        asked = _named(line)
        if (
            asked
            and not line.is_constraint
            and canonicalize_name(asked.name) == name
            and not _allows(asked, version)
        ):
            yield line


def install_command(*arguments: str) -> str:
    """Returns a shell command that installs into the environment of this interpreter."""
    if importlib.util.find_spec("pip"):
        return shlex.join([sys.executable, "-m", "pip", "install", *arguments])
    return shlex.join(["uv", "pip", "install", "--python", sys.executable, *arguments])


def _read(path: str) -> str | None:
    """Returns None for what only uv reads: a URL, or the UTF-16 that PowerShell writes."""
    if "://" in path or "${" in path:
        return None
    content = files.read_bounded(path, FILE_BYTES_MAX, kind="requirements", remedy="Split it")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return None


def _split_option(text: str) -> tuple[str, str]:
    """Returns an option's flag and value, or else "" and the text."""
    option = _OPTION.match(text)
    return (option[1], option[2].strip("\"'")) if option else ("", text)


def _logical_lines(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Joins continued lines and drops comments. Each comes with the number of its last line."""
    pending = ""
    # The empty line at the end closes a last line that ends in a backslash.
    for number, raw in enumerate([*lines, ""], 1):
        line = pending + _COMMENT.sub("", raw).rstrip()
        pending = line[:-1] if line.endswith("\\") else ""
        if line and not line.endswith("\\"):
            yield number, line.strip()


class _Comparison:
    def __init__(self, path: list[str], folder: str, provided: list[str]) -> None:
        self.shortfall = Shortfall()
        self._path, self._folder, self._provided = path, folder, provided

    def add(self, line: Line) -> None:
        if line.is_constraint:  # It binds only a package that is installed.
            if (requirement := _named(line)) and self._installed(requirement.name):
                self._add_package(requirement, line.where)
            return
        flag, text = _split_option(line.text)
        if flag and flag not in _EDITABLES:
            return
        text = _TRAILING_OPTIONS.sub("", text)
        try:
            if not _LOCATION.match(text):
                return self._add_package(Requirement(text), line.where)
            location, _, marker = text.partition("; ")
            if not marker or _applies(Requirement(f"unnamed; {marker}")):
                self._add_location(location.strip(), None, line.where, is_editable=bool(flag))
        except InvalidRequirement as error:
            reason = str(error).splitlines()[0]
            raise UserError(
                f"{line.where}: {urls.without_secrets(text)[:200]!r} is not a requirement "
                f"({reason}). Write one on each line, as in torch or torch==2.5.1"
            ) from None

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
            self.shortfall.mismatched.append(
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

    def _record_path(self, location: str) -> str | None:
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
        path = self._record_path(location)
        if path and os.path.isdir(path) and not is_editable:
            self.shortfall.projects.append(path)
        url = Path(path).as_uri() if path else location.partition("#")[0]
        name = canonicalize_name(name or (egg[1] if egg else _last_part(url)))
        origins = [_origin(each) for each in metadata.distributions(path=self._path)]
        if name in self._provided or url in origins:
            return
        if (name and self._installed(name)) or _last_part(url) in map(_last_part, origins):
            self.shortfall.mismatched.append(
                f"{where} asks for another copy of {name} than is there"
            )
        else:
            self.shortfall.missing.append(name or "a package by its URL")


def _named(line: Line) -> Requirement | None:
    """Parses a line. Returns None for an option, a bare path or URL, or another platform's."""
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
    """Returns the URL that a package was installed from, as a requirement; "-" for an index."""
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    url: str = origin.get("url", "-")
    if checkout := origin.get("vcs_info"):
        revision = checkout.get("requested_revision")
        return f"{checkout['vcs']}+{url}" + (f"@{revision}" if revision else "")
    return url


def _last_part(url: str) -> str:
    """Returns 'toy' for git+https://host/team/toy.git@main, or for .../toy-1.0.tar.gz."""
    path = unquote(urlsplit(url).path).partition("@")[0].rstrip("/")
    return canonicalize_name(_ARCHIVE.sub("", os.path.basename(path)))
