"""The releases of BentoML that are tested. The current one is in .venv, and the old one is in a
folder that goes ahead of .venv's packages, with pins of its own."""

import fcntl
import functools
import shutil
import subprocess
import sys

from harness import ROOT


def env(project, *, is_old=False, **more):
    path = {"PYTHONPATH": str(old_packages())} if is_old else {}
    return {**path, "BENTOML_HOME": str(project.path / "home"), **more}


@functools.cache
def old_packages():
    """Installs them on first use, less what .venv has at the same version."""
    borrowed = (ROOT / "tools/pins.txt").read_text().splitlines()
    pins = (ROOT / "tools/bentoml/1.1.txt").read_text().splitlines()
    wanted = "\n".join([f"# {sys.version_info[:2]}", *(pin for pin in pins if pin not in borrowed)])
    folder = ROOT / "build/bentoml/1.1/site-packages"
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
    print(old_packages())
