"""The steps of `./dev test` but pytest. Each returns whether it passed."""

import os
import subprocess
from collections.abc import Callable
from concurrent.futures import Executor
from pathlib import Path

from tools.environment import PYTHON, ROOT, SANITIZED, Word

CORES = len(os.sched_getaffinity(0))


def c_files() -> list[Path]:
    folders = "bench", "src", "python", "tests"
    return sorted(path for folder in folders for path in Path(folder).rglob("*.[ch]"))


def clang_format() -> bool:
    return _status("clang-format", "--dry-run", "--Werror", *c_files()) == 0


def ruff() -> bool:
    return not any([_status("ruff", "check", "--quiet"), _status("ruff", "format", "--check")])


def mypy() -> bool:
    return _status("mypy") == 0


def start_clang_tidy(pool: Executor) -> Callable[[], bool]:
    """It is slow, so it runs in the time that the other steps leave. Returns the step itself."""

    def examine(source: Path) -> subprocess.CompletedProcess[str]:
        command: list[Word] = ["nice", "-19", "clang-tidy", "--quiet", "-p", SANITIZED, source]
        return subprocess.run(command, capture_output=True, text=True)

    def report() -> bool:
        failures = [done for done in runs if done.returncode != 0]
        for done in failures:
            print(done.stdout or done.stderr, flush=True)
        return not failures

    runs = pool.map(examine, [path for path in c_files() if path.suffix == ".c"])
    return report


def c_tests() -> bool:
    flags = ["--output-on-failure", "--no-tests=error", f"--parallel={CORES}"]
    return _status("ctest", "--test-dir", SANITIZED, *flags) == 0


def fuzzers() -> bool:
    return _status(PYTHON, "-m", "tools.fuzz", "--brief") == 0


def _status(*command: Word) -> int:
    return subprocess.run(command, cwd=ROOT).returncode
