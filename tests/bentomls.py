"""The releases of BentoML that are tested, each in a folder that goes ahead of .venv's packages.

Their requirements conflict with each other and with tools/pins.txt, so each has its own pins.
"""

import fcntl
import functools
import shutil
import subprocess
import sys

from harness import ROOT

CURRENT, OLD = "1.4", "1.1"


def env(release=CURRENT):
    """What makes a process import that release."""
    return {"PYTHONPATH": str(packages(release)), "BENTOML_DO_NOT_TRACK": "True"}


@functools.cache
def packages(release):
    """Installs it on first use, less what .venv has at the same version."""
    borrowed = (ROOT / "tools/pins.txt").read_text().splitlines()
    pins = (ROOT / f"tools/bentoml/{release}.txt").read_text().splitlines()
    wanted = "\n".join([f"# {sys.version_info[:2]}", *(pin for pin in pins if pin not in borrowed)])
    folder = ROOT / "build" / "bentoml" / release / "site-packages"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with open(folder.with_name("installed.txt"), "a+") as stamp:
        fcntl.flock(stamp, fcntl.LOCK_EX)
        stamp.seek(0)
        if stamp.read() != wanted or not folder.exists():
            shutil.rmtree(folder, ignore_errors=True)
            uv = shutil.which("uv") or ROOT / ".venv/bin/uv"
            options = ["--quiet", "--no-deps", f"--python={sys.executable}", f"--target={folder}"]
            command = [uv, "pip", "install", *options, "--requirements=-"]
            subprocess.run(command, input=wanted, text=True, check=True)
            (folder / "opentelemetry/__init__.py").touch()  # Or it would mix with .venv's.
            stamp.truncate(0)
            stamp.write(wanted)
    return folder


if __name__ == "__main__":
    print(packages(sys.argv[1] if sys.argv[1:] else CURRENT))
