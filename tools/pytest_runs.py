"""Runs pytest once on each build. tools/pytest_builds.py says which tests each one gets."""

import os
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from tools.environment import PYTHON, ROOT, SANITIZED, SANITIZED_PYTHON

# Many tests spend their time waiting for a timer.
_WORKERS = len(os.sched_getaffinity(0)) * 3 // 2
_NO_TESTS_SELECTED = 5


def run(arguments: Sequence[str]) -> bool:
    """Passes if each build's tests do, and at least one test was selected."""
    builds = {
        "release": (PYTHON, {}),
        "core": (_mix_builds(), _for_our_programs()),
        "sanitized": (SANITIZED_PYTHON, sanitizer_environment()),
    }
    common = ["-m", "pytest", "-p", "tools.pytest_builds"]
    common += [f"--numprocesses={_WORKERS}", "--dist=loadgroup", *arguments]
    statuses = {
        subprocess.call([python, *common, f"--build={name}"], cwd=ROOT, env={**os.environ, **env})
        for name, (python, env) in builds.items()
    }
    return statuses - {_NO_TESTS_SELECTED} == {0}


def sanitizer_environment() -> dict[str, str]:
    return {**_for_our_programs(), **_for_python()}


def _mix_builds() -> Path:
    """Copies the sanitized environment, but gives it the release build's extension.

    Python then needs no sanitizer's runtime, which more than doubles the time that it takes.
    """
    whole, mixed = SANITIZED_PYTHON.parents[1], SANITIZED / "core"
    shutil.rmtree(mixed, ignore_errors=True)
    shutil.copytree(whole, mixed, symlinks=True)
    command = mixed / "bin" / "hotdesk"
    command.write_text(command.read_text().replace(str(whole), str(mixed)))
    extension = "lib/python*/site-packages/hotdesk/worker/_native*.so"
    shutil.copy(next(PYTHON.parents[1].glob(extension)), next(mixed.glob(extension)))
    return mixed / "bin" / "python"


def _for_our_programs() -> dict[str, str]:
    # Python never frees much of what it holds, so only our own programs look for leaks. The
    # runtime reads the file named for the program it is in, if there is one.
    folder = SANITIZED / "options"
    folder.mkdir(exist_ok=True)
    for program in "hotdesk", "hotdesk-keeper", "echo_replica":
        (folder / program).write_text("detect_leaks=1")
    return {
        "ASAN_OPTIONS": f"detect_leaks=0:include_if_exists='{folder}/%b'",
        "UBSAN_OPTIONS": "print_stacktrace=1",
    }


def _for_python() -> dict[str, str]:
    def locate(library: str) -> str:
        command = [os.environ.get("CC", "cc"), f"-print-file-name={library}"]
        return subprocess.check_output(command, text=True).strip()

    return {
        # Python is not linked to the runtime, which must load first, and must find libstdc++
        # loaded if a library is later to throw an exception.
        "LD_PRELOAD": f"{locate('libasan.so')} {locate('libstdc++.so.6')}",
        # Python's own allocator would hide the extension's use of a freed object.
        "PYTHONMALLOC": "malloc",
    }
