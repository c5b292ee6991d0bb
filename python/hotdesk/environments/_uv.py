"""Runs uv to fill a layer.

uv sees only the folder that it installs into. So for as long as it runs, that folder holds a
stub for each of the user's packages: its metadata, and no file. uv keeps the stubs that meet the
requirements, so it needs no index that has those packages, and replaces the others.
"""

import collections
import contextlib
import functools
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from hotdesk.base import urls
from hotdesk.base.errors import UserError, note
from hotdesk.environments import _pip, cache, requirements

_STUB = "hotdesk-stub"
_FAILURE_LINES_MAX = 60
_PROGRESS_PERIOD_S = 15
_PROGRESS = "Resolved ", "Download", "Building ", "Built ", "Updat", "Installed ", "warning: "
_DESTINATIONS = "--target", "-t", "--prefix", "--root", "--user", "--system", "--python", "-p"
# Index options may hold passwords, which any user could read on a command line. Each maps to the
# variable that uv takes in its place, and to the separator if that variable takes several values.
_INDEX_OPTIONS = {
    "-i": ("UV_INDEX_URL", ""),
    "--index-url": ("UV_INDEX_URL", ""),
    "--default-index": ("UV_DEFAULT_INDEX", ""),
    "--extra-index-url": ("UV_EXTRA_INDEX_URL", " "),
    "--index": ("UV_INDEX", " "),
    "-f": ("UV_FIND_LINKS", ","),
    "--find-links": ("UV_FIND_LINKS", ","),
}

# Python reads .pth files only in site folders, and a folder on PYTHONPATH is not one.
_SITECUSTOMIZE = '''\
"""Reads the .pth files of this folder, then runs the sitecustomize that this one hides."""
import importlib.machinery, importlib.util, os, site, sys

folder = os.path.dirname(__file__)
site.addsitedir(folder)
later = sys.path[sys.path.index(folder) + 1 :]
if hidden := importlib.machinery.PathFinder.find_spec("sitecustomize", later):
    hidden.loader.exec_module(importlib.util.module_from_spec(hidden))
'''


class Installer:
    def __init__(self, layer: str, folder: str, env: dict[str, str], *, is_for_pip: bool) -> None:
        self._layer, self._folder = Path(layer), folder
        self._env = {**os.environ, **env}
        self._pip = _pip.settings(self._env)
        if is_for_pip:  # uv would take a package from the first index that has any version.
            self._env.setdefault("UV_INDEX_STRATEGY", "unsafe-best-match")
        for name, value in (
            ("SSL_CERT_FILE", self._pip.cert),
            ("SSL_CLIENT_CERT", self._pip.client_cert),
            ("UV_INSECURE_HOST", " ".join(self._pip.trusted_hosts)),
            ("HTTP_PROXY", self._pip.proxy),
            ("HTTPS_PROXY", self._pip.proxy),
        ):
            if value:
                self._env.setdefault(name, value)
        if "UV_CACHE_DIR" not in self._env and not cache.can_write(cache.usual_folder("uv")):
            self._env["UV_CACHE_DIR"] = cache.folder_for("uv")

    def install(
        self,
        listing: requirements.Listing,
        options: list[str],
        *,
        projects: list[str],
        present: list[str],
        provided: list[str],
    ) -> str | None:
        """Returns uv's output if it fails. `present` are the folders of the user's packages.

        `projects` are the local folders among the lines. uv builds one afresh only if it is on the
        command line, and otherwise takes an earlier build of any that has the same pyproject.toml.
        """
        options = list(self._take_indexes(options))
        for option in options:
            if (flag := option.partition("=")[0]) in _DESTINATIONS:
                raise UserError(f"hotdesk chooses where packages go. Remove the option {flag}")
        self._add_stubs(present)
        lines = [*self._lines_of_pip(listing), *listing.given]
        # The lines may hold passwords, so they go in a folder that only we can read.
        with tempfile.TemporaryDirectory(dir=self._layer, prefix=".lists") as lists:
            # Paths in a list on standard input start from uv's working folder.
            Path(lists, "input").write_bytes(os.fsencode("\n".join(lines)))
            command = [_find_uv(), "pip", "install", "--color=never", "--compile-bytecode", "-r-"]
            command += f"--python={sys.executable}", f"--target={self._layer}", *options, *projects
            for name, content in ("constraints", _own_requirements()), ("excludes", provided):
                (path := Path(lists, f"{name}.txt")).write_text("\n".join(content))
                command.append(f"--{name}={path.as_uri() if ' ' in lists else path}")
            run = functools.partial(self._run, command, Path(lists, "input"))
            # Without a network, what uv has downloaded before may do.
            if (failure := run(self._env)) and run({**self._env, "UV_OFFLINE": "1"}):
                return failure
        self._finish()
        return None

    def _take_indexes(self, options: list[str]) -> Iterator[str]:
        """Moves the options that name an index to uv's environment, and yields the others."""
        words = iter(options)
        for word in words:
            flag, equals, value = word.partition("=")
            if flag not in _INDEX_OPTIONS:
                yield word
                continue
            name, separator = _INDEX_OPTIONS[flag]
            values = self._env.get(name) if separator else "", value if equals else next(words, "")
            self._env[name] = separator.join(filter(None, values))

    def _lines_of_pip(self, listing: requirements.Listing) -> Iterator[str]:
        """Yields pip's settings as options: a private name must not go to the public index."""
        pip = self._pip
        flags = "-i", "--index-url", "--no-index"
        has_own = any(line.text.startswith(flags) for line in listing.lines)
        if pip.no_index and not has_own:
            yield "--no-index"
        elif pip.index_url and not has_own:
            yield f"--index-url {pip.index_url}"
        for flag, values in (
            ("--extra-index-url", pip.extra_index_urls),
            ("--find-links", pip.find_links),
            ("--constraint", pip.constraints),
        ):
            for value in values:
                if "://" in value:
                    yield f"{flag} {value}"
                elif os.path.exists(path := os.path.abspath(os.path.expanduser(value))):
                    yield f"{flag} {path}"  # pip passes over an absent folder.

    def _add_stubs(self, present: list[str]) -> None:
        seen = set()
        for package in metadata.distributions(path=present):
            fields = package.metadata
            if "Name" not in fields or (name := canonicalize_name(fields["Name"])) in seen:
                continue
            seen.add(name)
            with contextlib.suppress(InvalidVersion, KeyError, TypeError):
                version = Version(fields["Version"])
                folder = self._layer / f"{name.replace('-', '_')}-{version}.dist-info"
                folder.mkdir()
                texts = {"INSTALLER": _STUB, "METADATA": _metadata(package), "RECORD": ""}
                if origin := package.read_text("direct_url.json"):
                    texts["direct_url.json"] = origin
                texts["RECORD"] = "".join(f"{folder.name}/{file},,\n" for file in texts)
                for file, text in texts.items():
                    (folder / file).write_text(text, encoding="utf-8")

    def _finish(self) -> None:
        for mark in list(self._layer.glob("*.dist-info/INSTALLER")):
            if mark.read_text() == _STUB:
                shutil.rmtree(mark.parent)
        if any(self._layer.glob("*.pth")) and not (self._layer / "sitecustomize.py").exists():
            (self._layer / "sitecustomize.py").write_text(_SITECUSTOMIZE)

    def _run(self, command: list[str], lines: Path, env: dict[str, str]) -> str | None:
        output: collections.deque[str] = collections.deque(maxlen=_FAILURE_LINES_MAX)
        with (
            _logging_progress(),
            lines.open("rb") as stdin,
            subprocess.Popen(
                command,
                cwd=self._folder,
                env=env,
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
            ) as process,
        ):
            for line in map(urls.without_secrets, process.stdout or ()):
                if line.lstrip().startswith(_PROGRESS):
                    note(f"uv: {line.strip()}")
                elif not line.startswith("Using "):
                    output.append(f"    {line.rstrip()}")
        if process.returncode:
            return "\n".join(output) or f"    uv ended with status {process.returncode}"
        return None


@contextlib.contextmanager
def _logging_progress() -> Iterator[None]:
    """Logs a line now and then, since uv is silent during a large download or a build."""
    done, began = threading.Event(), time.monotonic()

    def remind() -> None:
        while not done.wait(_PROGRESS_PERIOD_S):
            note(f"still installing, after {time.monotonic() - began:.0f} s")

    thread = threading.Thread(target=remind)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _find_uv() -> str:
    try:
        import uv

        return str(uv.find_uv_bin())
    except (ImportError, FileNotFoundError):
        remedy = requirements.install_command("uv")
        raise UserError(f"uv, which installs apps' packages, is missing. Run `{remedy}`") from None


def _metadata(package: metadata.Distribution) -> str:
    """Returns the text of a stub's METADATA. An egg has no such file to copy."""
    fields = package.metadata
    lines = ["Metadata-Version: 2.1", f"Name: {fields['Name']}", f"Version: {fields['Version']}"]
    lines += (f"Provides-Extra: {extra}" for extra in fields.get_all("Provides-Extra") or [])
    lines += (f"Requires-Dist: {need}" for need in package.requires or [])
    return "\n".join([*lines, ""])


def _own_requirements() -> list[str]:
    """Returns hotdesk's own requirements: in a replica, it imports from the layer too."""
    with contextlib.suppress(metadata.PackageNotFoundError):
        return [need for need in metadata.requires("hotdesk") or [] if "extra ==" not in need]
    return []
