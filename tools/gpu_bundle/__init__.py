"""Packs hotdesk and the GPU check into a folder, for a machine that has no network."""

import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tools.environment import BUILD, DEBIAN, PINS, PYTHON, ROOT, Word

PYTHON_VERSION = "3.12"

_BYTES_MAX = 64 << 20
_PIP = "pip==26.3.1"  # uv cannot download a wheel without installing it.
_GLIBC_MINORS = range(17, 29)  # pip takes each manylinux tag to the letter.
_MANIFEST = "bundle.json"
# What the stages import from the repository.
_SOURCES = (
    *("tools/__init__.py", "tools/gpu_check/**/*.py", "bench/__init__.py"),
    *("bench/with_and_without.py", "bench/apps/__init__.py", "bench/apps/stock/__init__.py"),
    *("bench/apps/stock/loop.py", "bench/apps/stock/work.py"),
)


class BundleError(Exception):
    pass


def write(folder: Path, python_version: str) -> int:
    """Replaces an earlier bundle there, and nothing else. Returns the size in bytes."""
    if folder.exists() and not (folder / _MANIFEST).exists():
        raise BundleError(f"{folder} exists, and is no bundle. Name another folder")
    with tempfile.TemporaryDirectory() as scratch:
        draft = Path(scratch, "bundle")
        _build_wheel(draft / "wheels")
        _download_dependencies(draft / "wheels", python_version, Path(scratch))
        _copy_stages(draft / "stages")
        shutil.copy(Path(__file__).with_name("check.py"), draft)
        manifest = {"python": python_version, "processor": platform.machine(), "commit": _commit()}
        (draft / _MANIFEST).write_text(json.dumps(manifest) + "\n")

        size = sum(path.stat().st_size for path in draft.rglob("*") if path.is_file())
        if size >= _BYTES_MAX:
            raise BundleError(f"the bundle has {size >> 20} MiB, and must have under 64")
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(draft, folder)
    return size


def _build_wheel(wheels: Path) -> None:
    """From the objects of the release build."""
    flags = ["--wheel", "--no-build-isolation", "--no-create-gitignore", f"--python={PYTHON}"]
    flags += [f"-Cbuild-dir={BUILD / 'main'}", f"-Ccmake.define.HOTDESK_DEBIAN_ROOT={DEBIAN}"]
    _uv("build", *flags, f"--out-dir={wheels}")


def _download_dependencies(wheels: Path, python_version: str, scratch: Path) -> None:
    """All but uv and pip, which are large, and only serve to install from a network."""
    version, pins = f"--python-version={python_version}", scratch / "pins.txt"
    flags = [f"--constraints={PINS}", f"--output-file={pins}"]
    flags += "--no-emit-package=uv", "--no-emit-package=pip"
    _uv("pip", "compile", version, *flags, "pyproject.toml")
    flags = [f"--platform=manylinux_2_{minor}_{platform.machine()}" for minor in _GLIBC_MINORS]
    flags += ["--quiet", "--no-deps", "--only-binary=:all:", "--disable-pip-version-check"]
    pip = "tool", "run", f"--python={sys.executable}", f"--from={_PIP}", "pip"
    _uv(*pip, "download", version, *flags, f"--dest={wheels}", f"--requirement={pins}")


def _copy_stages(stages: Path) -> None:
    for source in (path for pattern in _SOURCES for path in ROOT.glob(pattern)):
        if source.name != "__main__.py":
            copy = stages / source.relative_to(ROOT)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, copy)


def _commit() -> str | None:
    command = ["git", "describe", "--always", "--dirty"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip() or None


def _uv(*arguments: Word) -> None:
    env = {**os.environ, "PATH": f"{PYTHON.parent}{os.pathsep}{os.environ['PATH']}"}
    command = ["uv", *arguments]
    # With --quiet, uv would hide the compiler's errors too.
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    if done.returncode:
        said = (done.stdout + done.stderr)[-4000:]
        raise BundleError(f"this failed: {' '.join(map(str, command))}\n{said}")
