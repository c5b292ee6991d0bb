"""Records a framework's own answers, for the tests to compare hotdesk's with."""

import argparse
import contextlib
import functools
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import harness

import differential
from bench import _network, _processes
from differential.client import Client

_START_S_MAX = 900
_PORT = 8000  # The namespace is ours alone.


def main():
    parser = argparse.ArgumentParser(prog="./dev record", description=__doc__)
    parser.add_argument("framework", choices=differential.names())
    parser.add_argument("runs", nargs="*", metavar="RUN", help="only these (default: all)")
    options = parser.parse_args()
    name, suite = options.framework, differential.load(options.framework)
    if unknown := [run for run in options.runs if run not in suite.runs]:
        parser.error(f"{unknown[0]!r} is not one of {', '.join(suite.runs)}")

    environment = harness.ROOT / "build" / "recorded" / name
    if suite.packages:
        suite.packages()
        environment = Path(sys.prefix)
    else:
        _install(environment, suite.requirements)
    if not _network.is_isolated():
        if not _network.can_isolate():
            sys.exit(
                "record: error: a framework may listen on every interface and call out, so it "
                "runs only in a network namespace, and `unshare -rn` fails here"
            )
        _network.execute_isolated([sys.executable, "-m", "differential", *sys.argv[1:]])
    _network.raise_loopback()
    # Unwinding stops the server. Nor may it inherit an ignored SIGINT from a background job.
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.default_int_handler)

    answers = differential.read_recording(name) if options.runs else {}
    for run in options.runs or suite.runs:
        print(f"Recording {run} on {suite.requirements[0]}", flush=True)
        with _serving(name, suite, suite.runs[run], environment / "bin") as client:
            cases = suite.runs[run].cases
            answers[run] = {case: differential.ask(cases[case], client) for case in cases}
        differential.write_recording(name, suite.requirements[0], answers)


def _install(environment, requirements):
    """What has no version of its own gets hotdesk's, so that only the servers differ."""
    stamp, wanted = environment / "installed.txt", "\n".join([sys.version, *requirements])
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"Installing {requirements[0]} in {environment.relative_to(harness.ROOT)}", flush=True)
    pinned = tuple(line.partition("==")[0] + "==" for line in requirements if "==" in line)
    pins = (harness.ROOT / "tools" / "pins.txt").read_text().splitlines()
    uv = ["uv", "--quiet"]
    subprocess.run([*uv, "venv", "--clear", "--python", sys.executable, environment], check=True)
    subprocess.run(
        [
            *uv,
            "pip",
            "install",
            "--compile-bytecode",
            "--python",
            environment,
            "-c-",
            *requirements,
        ],
        input="\n".join(pin for pin in pins if not pin.startswith(pinned)).encode(),
        check=True,
    )
    stamp.write_text(wanted)


@contextlib.contextmanager
def _serving(name, suite, run, programs):
    # The name is short because Ray puts Unix sockets deep below it.
    with tempfile.TemporaryDirectory(prefix="r") as folder:
        home = Path(folder)
        differential.copy_apps(name, home / "apps")
        for file, text in suite.home.items():
            (home / file).write_text(text)
        program, *arguments = (word.format(port=_PORT) for word in run.theirs)
        env = {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}", "LANG": "C.UTF-8"}
        env |= {"HOME": folder, "TMPDIR": folder, "PORT": str(_PORT), **suite.env_for(run)}
        with (home / "log").open("wb") as log:
            process = subprocess.Popen(
                [programs / program, *arguments],
                cwd=home / "apps" / run.folder,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            log = functools.partial((home / "log").read_text, errors="replace")
            client = Client(_PORT, process, home / "apps" / run.folder, log)
            deadline = time.monotonic() + _START_S_MAX
            while not client.answers(run.ready):
                if process.poll() is not None or time.monotonic() > deadline:
                    tail = log()[-8000:]
                    sys.exit(f"record: error: the server did not get ready. Its log ends:\n{tail}")
                time.sleep(0.2)
            yield client
        finally:
            _processes.stop(process)


if __name__ == "__main__":
    main()
