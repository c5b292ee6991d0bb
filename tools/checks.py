"""The steps of `./dev test`. Each returns whether it passed."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tools.environment import PYTHON, ROOT, SANITIZED, SANITIZED_PYTHON, Word

_CORES = len(os.sched_getaffinity(0))
_NO_TESTS_SELECTED = 5


def c_files() -> list[Path]:
    folders = "src", "python", "tests"
    return sorted(path for folder in folders for path in Path(folder).rglob("*.[ch]"))


def clang_format() -> bool:
    return _status("clang-format", "--dry-run", "--Werror", *c_files()) == 0


def ruff() -> bool:
    return not any([_status("ruff", "check", "--quiet"), _status("ruff", "format", "--check")])


def mypy() -> bool:
    return _status("mypy") == 0


def clang_tidy() -> bool:
    def passes(source: Path) -> bool:
        command: list[Word] = ["clang-tidy", "--quiet", "-p", SANITIZED, source]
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


def pytest(arguments: Sequence[str]) -> bool:
    """Passes if each build's tests do, and at least one test was selected."""
    common = ["-m", "pytest", "-p", "tools.pytest_builds"]
    common += [f"--numprocesses={_CORES}", "--dist=loadgroup", *arguments]
    statuses = {
        _status(PYTHON, *common, "--build=release"),
        _status(SANITIZED_PYTHON, *common, "--build=sanitized", env=_sanitizer_environment()),
    }
    return statuses - {_NO_TESTS_SELECTED} == {0}


def _sanitizer_environment() -> dict[str, str]:
    def locate(library: str) -> str:
        command = [os.environ.get("CC", "cc"), f"-print-file-name={library}"]
        return subprocess.check_output(command, text=True).strip()

    # Python never frees much of what it holds, so only our own programs look for leaks. The
    # runtime reads the file named for the program it is in, if there is one.
    folder = SANITIZED / "options"
    folder.mkdir(exist_ok=True)
    for program in "hotdesk", "hotdesk-keeper":
        (folder / program).write_text("detect_leaks=1")
    return {
        # Python is not linked to the runtime, which must load first, and must find libstdc++
        # loaded if a library is later to throw an exception.
        "LD_PRELOAD": f"{locate('libasan.so')} {locate('libstdc++.so.6')}",
        "ASAN_OPTIONS": f"detect_leaks=0:include_if_exists='{folder}/%b'",
        "UBSAN_OPTIONS": "print_stacktrace=1",
        # Python's own allocator would hide the extension's use of a freed object.
        "PYTHONMALLOC": "malloc",
    }


def _status(*command: Word, env: Mapping[str, str] | None = None) -> int:
    return subprocess.run(command, cwd=ROOT, env={**os.environ, **(env or {})}).returncode
