"""Makes .venv and the two builds of hotdesk. Every step is quick when it has been done before."""

import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path

from tools import debian

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
PINS = Path("tools/pins.txt")

BUILD = ROOT / "build"
SANITIZED = BUILD / "sanitized"
SANITIZED_PYTHON = SANITIZED / "venv" / "bin" / "python"
DEBIAN = BUILD / "debian"
_UV = BUILD / "uv"

GROUPS = ["--group=build", "--group=lint", "--group=test"]
EXAMPLES = sorted(path.relative_to(ROOT) for path in ROOT.glob("examples/*/requirements.txt"))

Word = str | Path


def say(message: str) -> None:
    print(f"dev: {message}", file=sys.stderr, flush=True)


def run(*command: Word) -> None:
    subprocess.run(command, check=True)


def activate() -> None:
    """Puts uv and .venv's commands on the PATH, making them first if need be."""
    _get_uv()
    _prepend("PATH", _UV / "bin", VENV / "bin")
    # As pip and apt do, so that a company's own certificate authority works.
    os.environ.setdefault("UV_SYSTEM_CERTS", "1")
    # Container images often set it. Each process of the tests would then compile torch anew.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    _make_venv(PYTHON)


def install(*requirements: Word) -> None:
    """Installs into .venv what hotdesk needs to build and run, and `requirements` too."""
    say("installing Python packages")
    always = ["--requirements=pyproject.toml", "--group=build", f"--constraints={PINS}"]
    _pip_install(PYTHON, *always, *requirements)


def install_everything() -> None:
    install(*GROUPS, *(f"--requirements={path}" for path in EXAMPLES))


def build(*, strict: bool) -> None:
    """The release build, in .venv. Changes to Python files take effect without another."""
    say("building hotdesk")
    options = ["HOTDESK_STRICT"] if strict else []
    _build(PYTHON, BUILD / "main", options, "--editable")


def build_sanitized() -> None:
    """The sanitized build and the C tests, in a second environment that borrows from .venv."""
    say("building hotdesk with sanitizers")
    _make_venv(SANITIZED_PYTHON)
    (_site_packages(SANITIZED_PYTHON) / "borrowed.pth").write_text(str(_site_packages(PYTHON)))
    options = ["HOTDESK_STRICT", "HOTDESK_SANITIZE", "HOTDESK_TESTS"]
    _build(SANITIZED_PYTHON, SANITIZED, options, "--compile-bytecode")


def get_wrk() -> None:
    if not shutil.which("wrk"):
        say("unpacking Debian's wrk")
        debian.unpack(DEBIAN, "wrk", "libluajit-5.1-2")
        _prepend("PATH", DEBIAN / "usr/bin")
        _prepend("LD_LIBRARY_PATH", DEBIAN / "usr/lib" / sysconfig.get_config_var("MULTIARCH"))


def _get_uv() -> None:
    pin = next(line for line in PINS.read_text().splitlines() if line.startswith("uv=="))
    if (_UV / f"{pin.replace('==', '-')}.dist-info").exists():
        return
    say("installing uv")
    pip: list[Word] = ["-m", "pip"]
    if not importlib.util.find_spec("pip"):
        debian.unpack(DEBIAN, "python3-pip-whl")
        pip = [next(DEBIAN.glob("usr/share/python-wheels/pip-*.whl")) / "pip"]
    shutil.rmtree(_UV, ignore_errors=True)
    quiet = ["--quiet", "--quiet", "--disable-pip-version-check"]
    run(sys.executable, *pip, "install", *quiet, "--target", _UV, pin)


def _make_venv(python: Path) -> None:
    if not python.exists():
        base = PYTHON if PYTHON.exists() else sys.executable
        run("uv", "venv", "--quiet", "--clear", "--python", base, python.parents[1])


def _site_packages(python: Path) -> Path:
    return next(python.parents[1].glob("lib/python*/site-packages"))


def _pip_install(python: Path, *arguments: Word) -> None:
    run("uv", "pip", "install", "--quiet", "--python", python, *arguments)


def _build(python: Path, folder: Path, options: Iterable[str], mode: str) -> None:
    # CMake remembers an option, so those that are off must be named too.
    defines = {"HOTDESK_STRICT": "OFF", **dict.fromkeys(options, "ON")}
    defines["HOTDESK_DEBIAN_ROOT"] = str(DEBIAN)
    settings = [f"-Ccmake.define.{name}={value}" for name, value in defines.items()]
    settings += [f"-Cbuild-dir={folder}", "-Cinstall.strip=false"]
    _pip_install(python, "--no-deps", "--no-build-isolation", "--reinstall", *settings, mode, ".")


def _prepend(variable: str, *folders: Path) -> None:
    before = [os.environ[variable]] if os.environ.get(variable) else []
    os.environ[variable] = os.pathsep.join([*map(str, folders), *before])
