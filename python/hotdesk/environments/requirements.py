"""Compares pip requirements with what is installed, so that a start which lacks nothing skips uv.

uv gets the requirements as the user gave them, and reads the files itself. They are read here only
for that comparison and for the cache key.
"""

import itertools
import json
import os
import re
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
_TRAILING_OPTIONS = re.compile(r"\s+(--[a-z]|-C).*")  # Such as --hash.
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
    """The requirements that an app asks for."""

    given: list[str]  # The lines for uv, in which a file is `-r PATH`.
    lines: list[Line] = field(default_factory=list)  # `given`, with local includes expanded.
    links: list[str] = field(default_factory=list)  # The local folders of --find-links.


@dataclass(frozen=True, kw_only=True)
class Wanted:
    """A list of requirements, and how to install it."""

    listing: Listing
    source: str  # Where the user wrote the requirements.
    folder: str  # Where relative paths start.
    options: list[str] = field(default_factory=list)  # For `uv pip install`.
    env: dict[str, str] = field(default_factory=dict)  # For the installer and for builds.
    provided: list[str] = field(default_factory=list)  # Replaced by hotdesk, such as ray.
    is_for_pip: bool = True  # Whether indexes are searched as pip does it.


def parse(texts: Iterable[str], *, where: str, folder: str, names: dict[str, str]) -> Listing:
    """Parses requirements, follows includes from `folder`, and expands `${NAME}` from `names`."""
    listing = Listing([expand(text, names) for _, text in _logical_lines(texts)])
    count = itertools.count(1)

    def add(line: Line, folder: str, depth: int) -> None:
        if next(count) > LINES_MAX:
            raise UserError(f"{line.where}: this is over {LINES_MAX:,} lines of requirements")
        flag, value = _split_option(line.text)
        path = os.path.join(folder, expand(value, os.environ))
        if flag in _LINKS and os.path.exists(path):
            listing.links.append(path)
        if flag not in _INCLUDES + _CONSTRAINTS or "://" in path or "${" in path:
            return listing.lines.append(line)
        if depth == INCLUDE_DEPTH_MAX:
            raise UserError(f"{path} includes itself, or is over {INCLUDE_DEPTH_MAX} includes deep")
        is_constraint = line.is_constraint or flag in _CONSTRAINTS
        for number, text in _logical_lines(_read(path).splitlines()):
            included = Line(expand(text, names), f"{path}:{number}", is_constraint)
            add(included, os.path.dirname(path), depth + 1)

    for text in listing.given:
        add(Line(text, where), folder, 0)
    return listing


def expand(text: str, names: Mapping[str, str]) -> str:
    """Replaces each `${NAME}`. As under pip, a name that has no value stays."""
    return _VARIABLE.sub(lambda found: names.get(found[1], found[0]), text)


def pins_excluding(lines: list[Line], name: str, version: str) -> Iterator[Line]:
    """Yields the lines that ask for another version of this package."""
    for line in lines:
        asked = None if line.is_constraint else _named(line)
        if asked and canonicalize_name(asked.name) == name and not _allows(asked, version):
            yield line


def _read(path: str) -> str:
    """Decodes a file as `json` would, which covers the UTF-16 that PowerShell writes."""
    content = files.read_bounded(path, FILE_BYTES_MAX, kind="requirements", remedy="Split it")
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save the file as UTF-8") from None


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


class Shortfall:
    """The requirements in `lines` that the folders of `path` do not meet. `provided` are met."""

    def __init__(
        self, lines: list[Line], *, path: list[str], folder: str, provided: list[str]
    ) -> None:
        self.missing: list[str] = []  # Package names.
        self.mismatched: list[str] = []  # A sentence for each wrong version or URL.
        self.paths: list[str] = []  # The local wheels and projects that the lines name.
        self.projects: list[str] = []  # The paths that uv must build.
        self._path, self._folder, self._provided = path, folder, provided
        for line in lines:
            self._add(line)

    def _add(self, line: Line) -> None:
        flag, text = _split_option(line.text)
        if flag in _INCLUDES + _CONSTRAINTS:  # An include that `parse` could not follow.
            return self.mismatched.append(f"{line.where}: the file after {flag} is not checked")
        if line.is_constraint:  # A constraint applies only to a package that is installed.
            if (requirement := _named(line)) and self._installed(requirement.name):
                self._add_package(requirement, line.where)
            return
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
            return self.missing.append(name)
        if not _allows(requirement, found.version):
            self.mismatched.append(
                f"{where} asks for {name}{wanted}, but {found.version} is installed"
            )
        self.missing += [
            f"{needed.name} (for {name}[{extra}])"
            for extra in sorted(requirement.extras)
            for needed in map(Requirement, found.requires or [])
            if _applies(needed, extra) and not _applies(needed) and not self._has(needed)
        ]

    def _has(self, requirement: Requirement) -> bool:
        found = self._installed(requirement.name)
        return found is not None and _allows(requirement, found.version)

    def _add_location(
        self, location: str, name: str | None, where: str, *, is_editable: bool = False
    ) -> None:
        """Checks a requirement given by URL or path. If unnamed, the URL's last part names it."""
        egg = re.search(r"[#&]egg=([\w.-]+)", location)
        url = location.partition("#")[0]
        if "://" not in location or location.startswith("file:"):
            path = unquote(urlsplit(location).path) if location.startswith("file:") else location
            path = os.path.expanduser(re.sub(r"\[[\w, -]*\]$", "", path))  # Without its extras.
            path = os.path.normpath(os.path.join(self._folder, path))
            self.paths.append(path)
            if os.path.isdir(path) and not is_editable:
                self.projects.append(path)
            url = Path(path).as_uri()
        name = canonicalize_name(name or (egg[1] if egg else _last_part(url)))
        origins = [_origin(each) for each in metadata.distributions(path=self._path)]
        if name in self._provided or url in origins:
            return
        if (name and self._installed(name)) or _last_part(url) in map(_last_part, origins):
            self.mismatched.append(f"{where} asks for another copy of {name} than is there")
        else:
            self.missing.append(name or "a package by its URL")


def _named(line: Line) -> Requirement | None:
    """Parses a line. None for an option, a bare path or URL, or a marker that does not apply."""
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
