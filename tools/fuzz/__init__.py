"""Builds and runs the libFuzzer programs of tests/fuzz. The sanitized build must be there."""

import os
import shutil
import subprocess
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tools import debian
from tools.environment import BUILD, DEBIAN, SANITIZED, Word, run
from tools.fuzz._seeds import TARGETS

_FOLDER = BUILD / "fuzz"
_CORES = len(os.sched_getaffinity(0))


def briefly(names: Iterable[str]) -> bool:
    """Each from its seeds alone, for a fixed number of runs."""
    _build()
    shutil.rmtree(_FOLDER / "brief", ignore_errors=True)
    seed = os.environ.get("HOTDESK_SEED", "1")
    return _run_all(
        (name, _FOLDER / "brief" / name, [f"-seed={seed}", f"-runs={TARGETS[name].brief_runs}"])
        for name in names
    )


def at_length(names: Iterable[str], seconds: int) -> bool:
    """Each goes on from what its earlier runs found."""
    _build()
    flags = [f"-max_total_time={seconds}"]
    return _run_all((name, _FOLDER / "corpus" / name, flags) for name in names)


def _build() -> None:
    debian.unpack(DEBIAN, "libfuzzer-14-dev")
    run("cmake", "--build", SANITIZED, "--target", "fuzzers", "--", "--quiet")


def _run_all(jobs: Iterable[tuple[str, Path, list[str]]]) -> bool:
    with ThreadPoolExecutor(_CORES) as pool:
        return all(list(pool.map(lambda job: _run(*job), jobs)))


def _run(name: str, corpus: Path, flags: list[str]) -> bool:
    target, program = TARGETS[name], SANITIZED / f"fuzz_{name}"
    corpus.mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(target.seeds()):
        (corpus / f"seed-{index}").write_bytes(seed)
    words = corpus.with_suffix(".dict")
    escaped = ("".join(f"\\x{byte:02x}" for byte in word) for word in target.words)
    words.write_text("# Words to insert.\n" + "".join(f'"{word}"\n' for word in escaped))

    # Standard error is closed, since bad input makes the code under test log without end.
    culprit = _FOLDER / f"{name}-failure"
    culprit.unlink(missing_ok=True)
    flags = [*flags, f"-dict={words}", f"-exact_artifact_path={culprit}", "-close_fd_mask=2"]
    done = _call(program, *flags, f"-max_len={target.bytes_max}", "-reload=0", corpus)
    lines = done.stdout.splitlines()
    if done.returncode == 0:
        print(f"{name}: {lines[-1]}", flush=True)
        return True
    again = _call(program, culprit) if culprit.exists() else None
    report = again.stdout if again and again.returncode else "\n".join(lines[-40:])
    print(f"{name} FAILED\n{report}", flush=True)
    return False


def _call(*command: Word) -> "subprocess.CompletedProcess[str]":
    return subprocess.run(
        [*command, "-timeout=60"],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    )
