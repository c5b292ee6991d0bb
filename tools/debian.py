"""Unpacks Debian packages into a folder. It needs no root and changes nothing outside the folder.

    python3 tools/debian.py FOLDER PACKAGE...

Only the standard library may be imported here.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

# The system's update hooks expect root, and write to the system's folders.
_PRIVATE_STATE = """
Dir::State::Lists "{folder}/lists";
Dir::Cache "{folder}";
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
Acquire::Languages "none";
"""


class UnavailableError(Exception):
    """This machine cannot download a package."""


def unpack(root: Path, *packages: str) -> None:
    """Afterwards `root` holds what installing the packages would have put in /, but no more."""
    unpacked = root / "unpacked"
    missing = [package for package in packages if not (unpacked / package).exists()]
    if not missing:
        return

    unpacked.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as downloads:
        _apt_get(["download", *missing], root, Path(downloads))
        for archive in Path(downloads).glob("*.deb"):
            subprocess.run(["dpkg", "--extract", archive, root], check=True)
    for package in missing:
        (unpacked / package).touch()


def unpack_with_dependencies(root: Path, package: str) -> None:
    """Also unpacks those of its dependencies that this machine lacks."""
    if (root / "unpacked" / package).exists():
        return
    simulate = ["install", "--simulate", "--reinstall", "--no-install-recommends", package]
    plan = _apt_get(simulate, root, Path.cwd())
    unpack(root, *sorted({*re.findall(r"^Inst (\S+)", plan, re.MULTILINE), package}))


def _apt_get(arguments: list[str], root: Path, folder: Path) -> str:
    def run(*words: str | Path) -> subprocess.CompletedProcess[str]:
        command = ["apt-get", "--quiet", *words]
        return subprocess.run(command, cwd=folder, capture_output=True, text=True)

    if not shutil.which("apt-get"):
        raise UnavailableError(f"there is no apt-get to {' '.join(arguments)} with.")
    state = root.resolve() / "apt"
    config = state / "apt.conf"
    if not config.exists():
        if (done := run(*arguments)).returncode == 0:
            return done.stdout
        # The system's package lists are absent or stale, and only root may update them.
        (state / "lists" / "partial").mkdir(parents=True, exist_ok=True)
        config.write_text(_PRIVATE_STATE.format(folder=state))
    # One unreachable source fails the update, though the packages may be in another.
    update = run("--config-file", config, "update")
    if (done := run("--config-file", config, *arguments)).returncode != 0:
        said = update.stderr + done.stderr
        raise UnavailableError(f"apt-get cannot {' '.join(arguments)}:\n{said}")
    return done.stdout


if __name__ == "__main__":
    try:
        unpack(Path(sys.argv[1]), *sys.argv[2:])
    except UnavailableError as error:
        sys.exit(str(error))
