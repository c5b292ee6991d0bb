"""Runs uv to fill a layer, with the indexes that pip would use.

uv sees only the folder that it installs into. So for as long as it runs, that folder holds a
stub for each of the user's packages: its metadata, and no file. uv keeps the stubs that meet the
requirements, so it needs no index that has those packages, and replaces the others.
"""

import collections
import contextlib
import json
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
from typing import Any

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from hotdesk.base import urls
from hotdesk.base.errors import UserError, note
from hotdesk.environments import cache, requirements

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

# Prints the settings of `pip install`. `pip config list` sorts pip's files by name, so its output
# does not show which value wins. `pip config get` takes one key of one section in each run.
_PIP_SETTINGS_SCRIPT = """\
import sys
sys.path[:] = filter(None, sys.path)  # The current folder may have a json.py.
import json
from pip._internal.commands import create_command
from pip._internal.models.index import PyPI

options = vars(create_command("install").parse_args([])[0])
if options["index_url"] == PyPI.simple_url:  # uv may have its own setting in place of the default.
    options["index_url"] = None
print(json.dumps(options, default=str))
"""


def install(
    wanted: requirements.Wanted, layer: Path, *, projects: list[str], present: list[str]
) -> str | None:
    """Installs into `layer`; returns uv's output on failure. `present`: user's package folders.

    `projects` are the local folders among the lines. uv builds one afresh only if it is on the
    command line, and otherwise takes an earlier build of any that has the same pyproject.toml.
    """
    env = {**os.environ, **wanted.env}
    pip = _pip_settings(env)
    env = _default_variables(pip, is_for_pip=wanted.is_for_pip) | env
    if "UV_CACHE_DIR" not in env and not cache.can_write(cache.usual_folder("uv")):
        env["UV_CACHE_DIR"] = cache.folder_for("uv")
    command = [_find_uv(), "pip", "install", "--color=never", "--compile-bytecode", "-r-"]
    command += f"--python={sys.executable}", f"--target={layer}"
    command += *_move_indexes(wanted.options, env), *projects
    _add_stubs(layer, present)

    # The lines may hold passwords, so they go in a folder that only we can read.
    with tempfile.TemporaryDirectory(dir=layer, prefix=".lists") as lists:
        # uv reads them on standard input, so that their paths start from its working folder.
        lines = [*_index_lines(pip, wanted.listing), *wanted.listing.given]
        (stdin := Path(lists, "input")).write_bytes(os.fsencode("\n".join(lines)))
        excluded = ["hotdesk", *wanted.provided]
        for name, content in ("constraints", _own_requirements()), ("excludes", excluded):
            (path := Path(lists, f"{name}.txt")).write_text("\n".join(content))
            command.append(f"--{name}={path.as_uri() if ' ' in lists else path}")
        failure = _run(command, stdin, wanted.folder, env)
        # Without a network, what uv has downloaded before may do.
        if failure and _run(command, stdin, wanted.folder, {**env, "UV_OFFLINE": "1"}):
            return failure

    for mark in list(layer.glob("*.dist-info/INSTALLER")):
        if mark.read_text() == _STUB:
            shutil.rmtree(mark.parent)
    if any(layer.glob("*.pth")) and not (layer / "sitecustomize.py").exists():
        (layer / "sitecustomize.py").write_text(_SITECUSTOMIZE)
    return None


def _pip_settings(env: dict[str, str]) -> dict[str, Any]:
    command = [sys.executable, "-c", _PIP_SETTINGS_SCRIPT]
    asked = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True)
    if asked.returncode:  # pip's output is left out, since it may quote a line with a password.
        raise UserError(
            "pip cannot tell its settings, so hotdesk does not know which index to use. To see "
            f"why, run `{sys.executable} -m pip install --help`. If pip is missing, install it"
        )
    return dict(json.loads(asked.stdout.splitlines()[-1]))


def _default_variables(pip: dict[str, Any], *, is_for_pip: bool) -> dict[str, str]:
    """Returns pip's network settings as the variables that uv reads."""
    found = {
        "SSL_CERT_FILE": pip["cert"],
        "SSL_CLIENT_CERT": pip["client_cert"],
        "UV_INSECURE_HOST": " ".join(pip["trusted_hosts"]),
        "HTTP_PROXY": pip["proxy"],
        "HTTPS_PROXY": pip["proxy"],
        # uv by itself takes a package from the first index that has any version.
        "UV_INDEX_STRATEGY": "unsafe-best-match" if is_for_pip else None,
    }
    return {name: value for name, value in found.items() if value}


def _move_indexes(options: list[str], env: dict[str, str]) -> Iterator[str]:
    """Moves the options that name an index into `env`, and yields the others."""
    words = iter(options)
    for word in words:
        flag, equals, value = word.partition("=")
        if flag in _DESTINATIONS:
            raise UserError(f"hotdesk chooses where packages go. Remove the option {flag}")
        if flag not in _INDEX_OPTIONS:
            yield word
            continue
        name, separator = _INDEX_OPTIONS[flag]
        values = env.get(name) if separator else "", value if equals else next(words, "")
        env[name] = separator.join(filter(None, values))


def _index_lines(pip: dict[str, Any], listing: requirements.Listing) -> Iterator[str]:
    """Yields pip's indexes as requirement lines, so that no private name goes to PyPI."""
    if not any(line.text.startswith(("-i", "--index-url", "--no-index")) for line in listing.lines):
        if pip["no_index"]:
            yield "--no-index"
        elif pip["index_url"]:
            yield f"--index-url {pip['index_url']}"
    for flag, values in (
        ("--extra-index-url", pip["extra_index_urls"]),
        ("--find-links", pip["find_links"]),
        ("--constraint", pip["constraints"]),
    ):
        for value in values:
            if "://" in value:
                yield f"{flag} {value}"
            elif os.path.exists(path := os.path.abspath(os.path.expanduser(value))):
                yield f"{flag} {path}"  # pip ignores a folder that does not exist.


def _add_stubs(layer: Path, present: list[str]) -> None:
    seen = set()
    for package in metadata.distributions(path=present):
        fields = package.metadata
        if "Name" not in fields or (name := canonicalize_name(fields["Name"])) in seen:
            continue
        seen.add(name)
        with contextlib.suppress(InvalidVersion, KeyError, TypeError):
            folder = layer / f"{name.replace('-', '_')}-{Version(fields['Version'])}.dist-info"
            folder.mkdir()
            texts = {"INSTALLER": _STUB, "METADATA": _metadata(package), "RECORD": ""}
            if origin := package.read_text("direct_url.json"):
                texts["direct_url.json"] = origin
            texts["RECORD"] = "".join(f"{folder.name}/{file},,\n" for file in texts)
            for file, text in texts.items():
                (folder / file).write_text(text, encoding="utf-8")


def _run(command: list[str], lines: Path, folder: str, env: dict[str, str]) -> str | None:
    """Runs uv and logs its progress. Returns the rest of its output if it fails."""
    output: collections.deque[str] = collections.deque(maxlen=_FAILURE_LINES_MAX)
    with (
        _logging_progress(),
        lines.open("rb") as stdin,
        subprocess.Popen(
            command,
            cwd=folder,
            env=env,
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        ) as uv,
    ):
        for line in map(urls.without_secrets, uv.stdout or ()):
            if line.lstrip().startswith(_PROGRESS):
                note(f"uv: {line.strip()}")
            elif not line.startswith("Using "):
                output.append(f"    {line.rstrip()}")
    if uv.returncode:
        return "\n".join(output) or f"    uv ended with status {uv.returncode}"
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
        remedy = f"{sys.executable} -m pip install uv"
        raise UserError(f"uv, which installs apps' packages, is missing. Run `{remedy}`") from None


def _metadata(package: metadata.Distribution) -> str:
    """Returns the text of a stub's METADATA. An egg has no such file to copy."""
    fields = package.metadata
    lines = ["Metadata-Version: 2.1", f"Name: {fields['Name']}", f"Version: {fields['Version']}"]
    lines += (f"Provides-Extra: {extra}" for extra in fields.get_all("Provides-Extra") or [])
    lines += (f"Requires-Dist: {need}" for need in package.requires or [])
    return "\n".join([*lines, ""])


def _own_requirements() -> list[str]:
    """Returns hotdesk's requirements, as constraints: a replica imports them from the layer."""
    with contextlib.suppress(metadata.PackageNotFoundError):
        return [need for need in metadata.requires("hotdesk") or [] if "extra ==" not in need]
    return []
