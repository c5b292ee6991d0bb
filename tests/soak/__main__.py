"""Sends a server mixed requests while everything goes wrong, and checks that it loses nothing."""

import argparse
import contextlib
import io
import random
import sys
import tempfile
from pathlib import Path

from harness import ROOT, Project

import soak
from soak import crowd
from soak.machine import log_of


def main():
    parser = argparse.ArgumentParser(prog="./dev soak", description=__doc__)
    parser.add_argument("--requests", type=int, default=1_000_000, help="default: a million")
    parser.add_argument("--rounds", type=int, default=10, help="how often the core is measured")
    parser.add_argument("--pause", type=float, default=2, help="mean seconds between two faults")
    parser.add_argument("--minutes", type=float, default=60, help="fail if it takes longer")
    parser.add_argument("--slow-clients", type=int, default=100, help="each moves 24 MiB")
    parser.add_argument("--slow-seconds", type=float, default=70, help="how long they are slow")
    parser.add_argument("--only", choices=["faults", "crowd"], help="run one of the two parts")
    parser.add_argument("--seed", type=int, default=random.getrandbits(32))
    parser.add_argument(
        "--sanitized", action="store_true", help="use the build with ASan and UBSan"
    )
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("--rounds must be at least 2, so that there are two measurements to compare")
    plan = soak.Plan(
        seed=options.seed,
        requests=options.requests,
        rounds=options.rounds,
        seconds_max=options.minutes * 60,
        pause_s=options.pause,
    )
    print(f"seed {plan.seed}", flush=True)

    if options.only != "crowd":
        _run_part("faults", soak.run, plan)
    if options.only != "faults" and options.sanitized:
        print("The slow clients are left out: sanitizers take more memory than they are allowed")
    elif options.only != "faults":
        slow = crowd.Plan(seed=plan.seed, clients=options.slow_clients, slow_s=options.slow_seconds)
        _run_part("crowd", crowd.run, slow)
    print("passed")


def _run_part(name, run, plan):
    log = ROOT / "build" / f"soak-{name}.log"
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="soak-"))
        quiet = stack.enter_context(contextlib.ExitStack())
        project = stack.enter_context(Project(Path(folder)))
        # On leaving, a project prints the end of its server's log. We keep all of it instead.
        stack.callback(quiet.enter_context, contextlib.redirect_stdout(io.StringIO()))
        stack.callback(lambda: log.write_bytes(log_of(project).read_bytes()))
        ledger = run(project, plan)

    for title, counts in ("requests", ledger.outcomes), ("faults", ledger.faults):
        if counts:
            listed = ", ".join(f"{kind} {count:,}" for kind, count in counts.most_common())
            print(f"{title}: {listed}", flush=True)
    if ledger.problems:
        sys.exit("\n".join([*ledger.problems, f"FAILED. The server's log is in {log}"]))


if __name__ == "__main__":
    main()
