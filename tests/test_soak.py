"""A short run of `./dev soak`, and proof that its ledger can fail."""

import os
import random
import time

import pytest
import soak
from soak import crowd
from soak.clients import Failure
from soak.ledger import LOST_STATE, Ledger


@pytest.fixture
def seed():
    seed = int(os.environ.get("HOTDESK_SEED", random.getrandbits(32)))
    print(f"HOTDESK_SEED={seed}")
    return seed


def problems(ledger):
    """Without their times."""
    return [problem.split(" ", 1)[1] for problem in ledger.problems]


def log_requests(ledger, *numbers):
    for number in numbers:
        line = f'T ::1 "GET /front/plain/{number}/0/1" 200 bytes=0 request_id="{number}"\n'.encode()
        ledger.read_access_log(line[:20])
        ledger.read_access_log(line[20:])


@pytest.mark.plain
def test_nothing_is_lost_or_leaked_while_everything_goes_wrong(project, seed):
    plan = soak.Plan(seed=seed, requests=8_000, rounds=2, seconds_max=300, pause_s=0.1)
    ledger = soak.run(project, plan)
    assert ledger.problems == []
    assert ledger.outcomes["plain"] > 1_000
    assert ledger.outcomes["finished jobs"] > 50


@pytest.mark.plain
def test_slow_clients_of_more_than_fits_in_memory_are_served_or_refused(project, seed):
    ledger = crowd.run(project, crowd.Plan(seed=seed, clients=40, slow_s=1))
    assert ledger.problems == []
    assert ledger.outcomes["neighbour"]


def test_the_ledger_notices_a_request_that_ends_twice_or_never_or_runs_twice():
    ledger = Ledger()
    for _ in range(4):
        ledger.note_reached(ledger.take_number())
    log_requests(ledger, 0, 1, 1, 3)
    ledger.balance("run 0 70\nrun 3 70\nrun 3 71\n")
    assert problems(ledger) == [
        "request 1 ended 2 times, by the access log",
        "the access log lacks 1 requests, from 2 on, and admits to 0 dropped lines",
        "request 3 is a POST, and ran 2 times",
    ]


@pytest.mark.parametrize(("admitted", "complaints"), [(1, 1), (2, 0)])
def test_the_access_log_may_lack_only_as_many_lines_as_it_admits(admitted, complaints):
    ledger = Ledger()
    for _ in range(3):
        ledger.note_reached(ledger.take_number())
    log_requests(ledger, 0)
    ledger.read_access_log(b"hotdesk: warning: %d lines were dropped, because\n" % admitted)
    ledger.balance("")
    assert len(ledger.problems) == complaints


def test_a_killed_replica_excuses_only_its_own_jobs():
    ledger = Ledger()
    ledger.killed.add(70)
    ledger.balance("begun 0 70\nbegun 1 71\nbegun 2 71\ndone 2 71\n")
    assert problems(ledger) == ["the job of request 1 was dropped, and no one killed 71"]


def test_state_may_be_lost_only_to_a_fault_of_its_own_app():
    ledger = Ledger()
    ledger.note_state("keeper", "first", time.monotonic())
    with ledger.excusing(["keeper"], {LOST_STATE}):
        pass
    ledger.note_state("keeper", "second", time.monotonic() + 1)
    assert ledger.problems == []
    with ledger.excusing(["left"], {LOST_STATE}):
        ledger.note_state("keeper", "third", time.monotonic() + 2)
    assert problems(ledger) == [
        "keeper has lost its state, though it was neither killed nor updated"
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
