"""The steps of `./dev test` before pytest. Each returns whether it passed."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tools.environment import PYTHON, ROOT, SANITIZED, Word

_CORES = len(os.sched_getaffinity(0))


def c_files() -> list[Path]:
    folders = "bench", "src", "python", "tests"
    return sorted(path for folder in folders for path in Path(folder).rglob("*.[ch]"))


def clang_format() -> bool:
    return _status("clang-format", "--dry-run", "--Werror", *c_files()) == 0


def ruff() -> bool:
    return not any([_status("ruff", "check", "--quiet"), _status("ruff", "format", "--check")])


def mypy() -> bool:
    return _status("mypy") == 0


def clang_tidy() -> bool:
    def passes(source: Path) -> bool:
        command: list[Word] = ["nice", "-19", "clang-tidy", "--quiet", "-p", SANITIZED, source]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode != 0:
            print(done.stdout or done.stderr, flush=True)
        return done.returncode == 0

    with ThreadPoolExecutor(_CORES) as pool:
        return all(list(pool.map(passes, (path for path in c_files() if path.suffix == ".c"))))


def c_tests() -> bool:
    flags = ["--output-on-failure", "--no-tests=error", f"--parallel={_CORES}"]
    return _status("ctest", "--test-dir", SANITIZED, *flags) == 0


def fuzzers() -> bool:
    return _status(PYTHON, "-m", "tools.fuzz", "--brief") == 0


def _status(*command: Word) -> int:
    return subprocess.run(command, cwd=ROOT).returncode
