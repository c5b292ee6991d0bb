"""Runs uv to fill a layer.

uv sees only the folder that it installs into. So for as long as it runs, that folder holds a
stand-in for each of the user's packages: its metadata, and no file. uv leaves alone those that will
do, needing no index that has them, and replaces the others.
"""

import collections
import configparser
import contextlib
import glob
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

from hotdesk.worker import cache
from hotdesk.worker.errors import UserError, note

_STAND_IN = "hotdesk-stand-in"
_FAILURE_LINES_MAX = 60
_PROGRESS_PERIOD_S = 15
_PROGRESS = "Resolved ", "Download", "Building ", "Built ", "Updat", "Installed ", "warning: "
_DESTINATIONS = "--target", "-t", "--prefix", "--root", "--user", "--system", "--python", "-p"
_PIP_FILES = "/etc/pip.conf", "/etc/xdg/pip/pip.conf", "~/.pip/pip.conf", "~/.config/pip/pip.conf"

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
        self._pip = _pip_settings(self._env)
        if is_for_pip:  # uv would take a package from the first index that has any version.
            self._env.setdefault("UV_INDEX_STRATEGY", "unsafe-best-match")
        if "cert" in self._pip:
            self._env.setdefault("SSL_CERT_FILE", self._pip["cert"])
        if "trusted-host" in self._pip:
            self._env.setdefault("UV_INSECURE_HOST", " ".join(self._pip["trusted-host"].split()))
        if "UV_CACHE_DIR" not in self._env and not cache.can_write(cache.usual_folder("uv")):
            self._env["UV_CACHE_DIR"] = cache.folder_for("uv")

    def install(
        self, lines: list[str], options: list[str], *, present: list[str], provided: list[str]
    ) -> str | None:
        """Returns uv's complaint if it fails. `present` are the folders of the user's packages."""
        for option in options:
            if option.partition("=")[0] in _DESTINATIONS:
                raise UserError(f"hotdesk chooses where packages go. Remove the option {option}")
        self._add_stand_ins(present)
        # The lines may hold passwords, so they go in a folder that only we can read.
        with tempfile.TemporaryDirectory(dir=self._layer, prefix=".lists") as lists:
            command = [_find_uv(), "pip", "install", "--color=never", "--compile-bytecode"]
            command += f"--python={sys.executable}", f"--target={self._layer}", *options
            for flag, content in (
                ("--requirements", [*self._indexes(lines), *lines]),
                ("--constraints", _own_needs()),
                ("--excludes", provided),
            ):
                path = Path(lists, f"{flag[2:]}.txt")
                path.write_text("\n".join(content), encoding="utf-8", errors="surrogateescape")
                command.append(f"{flag}={path.as_uri() if ' ' in lists else path}")
            failure = self._run(command, self._env)
            # Without a network, what uv has downloaded before may do.
            if failure and self._run(command, {**self._env, "UV_OFFLINE": "1"}):
                return failure
        self._finish()
        return None

    def _indexes(self, lines: list[str]) -> Iterator[str]:
        """pip's settings, since a private name must not be looked for on the public index."""
        has_own = any(line.startswith(("-i", "--index-url", "--no-index")) for line in lines)
        if self._pip.get("no-index", "").lower() in ("1", "true", "yes", "on") and not has_own:
            yield "--no-index"
        elif "index-url" in self._pip and not has_own:
            yield f"--index-url {self._pip['index-url']}"
        for name in "extra-index-url", "find-links":
            for value in self._pip.get(name, "").split():
                if "://" in value or os.path.exists(value):  # pip passes over an absent folder.
                    yield f"--{name} {value}"

    def _add_stand_ins(self, present: list[str]) -> None:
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
                texts = {"INSTALLER": _STAND_IN, "METADATA": _metadata(package), "RECORD": ""}
                if origin := package.read_text("direct_url.json"):
                    texts["direct_url.json"] = origin
                texts["RECORD"] = "".join(f"{folder.name}/{file},,\n" for file in texts)
                for file, text in texts.items():
                    (folder / file).write_text(text, encoding="utf-8")

    def _finish(self) -> None:
        for mark in list(self._layer.glob("*.dist-info/INSTALLER")):
            if mark.read_text() == _STAND_IN:
                shutil.rmtree(mark.parent)
        if any(self._layer.glob("*.pth")) and not (self._layer / "sitecustomize.py").exists():
            (self._layer / "sitecustomize.py").write_text(_SITECUSTOMIZE)
        if names := sorted(glob.glob("*.dist-info", root_dir=self._layer)):
            note(f"installed {', '.join(name.removesuffix('.dist-info') for name in names)}")

    def _run(self, command: list[str], env: dict[str, str]) -> str | None:
        said: collections.deque[str] = collections.deque(maxlen=_FAILURE_LINES_MAX)
        with (
            _showing_patience(),
            subprocess.Popen(
                command,
                cwd=self._folder,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
            ) as process,
        ):
            for line in process.stdout or ():
                if line.lstrip().startswith(_PROGRESS):
                    note(f"uv: {line.strip()}")
                elif not line.startswith("Using "):
                    said.append(f"    {line.rstrip()}")
        if process.returncode:
            return "\n".join(said) or f"    uv ended with status {process.returncode}"
        return None


@contextlib.contextmanager
def _showing_patience() -> Iterator[None]:
    """uv is silent for as long as a large download or a build takes."""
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
    with contextlib.suppress(ImportError, FileNotFoundError):
        import uv

        return str(uv.find_uv_bin())
    if found := shutil.which("uv"):
        return found
    raise UserError("uv, which installs apps' packages, is missing. Install it where hotdesk is")


def _metadata(package: metadata.Distribution) -> str:
    """Written afresh, because an egg keeps its requirements elsewhere."""
    fields = package.metadata
    lines = ["Metadata-Version: 2.1", f"Name: {fields['Name']}", f"Version: {fields['Version']}"]
    lines += (f"Provides-Extra: {extra}" for extra in fields.get_all("Provides-Extra") or [])
    lines += (f"Requires-Dist: {need}" for need in package.requires or [])
    return "\n".join([*lines, ""])


def _own_needs() -> list[str]:
    """hotdesk's runtime shares the layer's packages with the app."""
    with contextlib.suppress(metadata.PackageNotFoundError):
        return [need for need in metadata.requires("hotdesk") or [] if "extra ==" not in need]
    return []


def _pip_settings(env: dict[str, str]) -> dict[str, str]:
    """What `pip install` would take from its files and variables."""
    chosen = env.get("PIP_CONFIG_FILE", "")
    paths = [*map(os.path.expanduser, _PIP_FILES), os.path.join(sys.prefix, "pip.conf"), chosen]
    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read([] if chosen == os.devnull else paths, encoding="utf-8-sig")
    except (configparser.Error, UnicodeDecodeError) as error:
        cause = getattr(error, "source", "pip.conf")  # The message could quote a password.
        raise UserError(f"cannot read pip's settings in {cause}. Correct the file") from None
    found = [parser[name].items() for name in ("global", "install") if name in parser]
    variables = [(name[4:], value) for name, value in env.items() if name.startswith("PIP_")]
    pairs = [*(pair for section in found for pair in section), *variables]
    return {name.lower().replace("_", "-"): value for name, value in pairs if value}
