"""Unpacks Debian packages into a folder. It needs no root and changes nothing outside the folder.

    python3 tools/debian.py FOLDER PACKAGE...

A package's dependencies do not come with it. Only the standard library may be imported here.
"""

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
    """Afterwards `root` holds what installing the packages would have put in /."""
    unpacked = root / "unpacked"
    missing = [package for package in packages if not (unpacked / package).exists()]
    if not missing:
        return
    if not shutil.which("apt-get"):
        raise UnavailableError(f"there is no apt-get to download {', '.join(missing)} with.")

    unpacked.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as downloads:
        _download(missing, downloads, root.resolve() / "apt")
        for archive in Path(downloads).glob("*.deb"):
            subprocess.run(["dpkg", "--extract", archive, root], check=True)
    for package in missing:
        (unpacked / package).touch()


def _download(packages: list[str], downloads: str, state: Path) -> None:
    def apt_get(*arguments: str | Path) -> subprocess.CompletedProcess[str]:
        command = ["apt-get", "--quiet", *arguments]
        return subprocess.run(command, cwd=downloads, capture_output=True, text=True)

    if apt_get("download", *packages).returncode == 0:
        return

    # The system's package lists are absent or stale, and only root may update them.
    (state / "lists" / "partial").mkdir(parents=True, exist_ok=True)
    config = state / "apt.conf"
    config.write_text(_PRIVATE_STATE.format(folder=state))
    # One unreachable source fails the update, though the packages may be in another.
    update = apt_get("--config-file", config, "update")
    download = apt_get("--config-file", config, "download", *packages)
    if download.returncode != 0:
        said = update.stderr + download.stderr
        raise UnavailableError(f"apt-get cannot download {', '.join(packages)}:\n{said}")


if __name__ == "__main__":
    try:
        unpack(Path(sys.argv[1]), *sys.argv[2:])
    except UnavailableError as error:
        sys.exit(str(error))
