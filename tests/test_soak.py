"""A short run of `./dev soak`, and proof that its ledger can fail."""

import os
import random
import time

import pytest
import soak
from soak.clients import Failure
from soak.ledger import Ledger


@pytest.mark.plain
def test_nothing_is_lost_or_leaked_while_everything_goes_wrong(project):
    seed = int(os.environ.get("HOTDESK_SEED", random.getrandbits(32)))
    print(f"HOTDESK_SEED={seed}")
    plan = soak.Plan(seed=seed, requests=8_000, rounds=2, seconds_max=300, pause_s=0.1)
    ledger = soak.run(project, plan)
    assert ledger.problems == []
    assert ledger.outcomes["plain"] > 1_000


def test_the_ledger_notices_a_request_that_ends_twice_or_never_or_runs_twice():
    ledger = Ledger()
    for _ in range(4):
        ledger.note_reached(ledger.take_number())
    for number in 0, 1, 1, 3:
        line = f'T ::1 "GET /front/plain/{number}/0/1" 200 bytes=0 request_id="{number}"\n'.encode()
        ledger.read_access_log(line[:20])
        ledger.read_access_log(line[20:])
    ledger.balance(b"0\n3\n3\n")
    assert [problem.split(" ", 1)[1] for problem in ledger.problems] == [
        "request 1 ended 2 times, by the access log",
        "request 2 ended 0 times, by the access log",
        "request 3 is a POST, and ran 2 times",
    ]


def test_a_fault_excuses_only_its_own_failures_of_its_own_apps_while_it_lasts():
    ledger, began_s = Ledger(), time.monotonic()
    with ledger.excusing(["front"], {502}):
        pass
    ledger.note_failure("excused", "front", Failure(502), began_s)
    ledger.note_failure("status", "front", Failure(503), began_s)
    ledger.note_failure("app", "graph", Failure(502), began_s)
    ledger.note_failure("late", "front", Failure(502), time.monotonic() + 1)
    assert [problem.split()[1] for problem in ledger.problems] == ["status", "app", "late"]
