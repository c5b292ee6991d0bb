"""Keeps a server busy while everything goes wrong, and checks that it loses nothing.

A run has rounds. Each has clients and faults, and then a rest, in which the core is measured. The
seed decides what each client asks and which faults come, but not how they interleave."""

import asyncio
import random
import signal
import time
from dataclasses import dataclass

import uvloop
from harness import IS_SANITIZED

from soak.clients import JOBS, PATIENCE_S, Client
from soak.faults import Faults
from soak.ledger import Ledger
from soak.machine import Machine

_CLIENTS = {"front": 48, "graph": 14, "left": 1, "right": 1, "keeper": 1}
# For the dashboard's history and for gaps in the heap. In a million, 5 bytes a request pass it.
_MEMORY_SLACK_KIB = 4096
_QUIET_S = 2.5  # By then the core has given back the memory that it has freed.


@dataclass(frozen=True, kw_only=True)
class Plan:
    seed: int
    requests: int
    rounds: int
    seconds_max: float
    pause_s: float = 2  # Between two faults of a group, on average.


def run(project, plan):
    """Returns the ledger, which has the problems."""
    ledger = Ledger()
    return uvloop.run(_Soak(Machine(project, ledger.read_access_log), plan, ledger).run())


class _Soak:
    def __init__(self, machine, plan, ledger):
        self._machine, self._plan, self._ledger = machine, plan, ledger
        self._chance = random.Random(plan.seed)
        self._clients = [
            Client(machine.server.port, app, self._ledger, self._new_chance())
            for app, count in _CLIENTS.items()
            for _ in range(count)
        ]
        self._decks = [
            self._deal(group, self._new_chance())
            for group in Faults(machine, self._ledger, self._new_chance()).groups
        ]
        self._began_s = time.monotonic()
        self._goal = self._faulting = 0

    def _new_chance(self):
        return random.Random(self._chance.getrandbits(64))

    def _deal(self, group, chance):
        """Every fault comes once before any comes again, each with the pause before it."""
        while True:
            for name in chance.sample(sorted(group), len(group)):
                yield chance.uniform(0, 2 * self._plan.pause_s), name, group[name]

    async def run(self):
        tasks = list(map(asyncio.create_task, [self._rounds(), self._watch()]))
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        for client in self._clients:
            client.hang_up()
        for task in done:
            task.result()
        if not self._ledger.problems:
            if status := await asyncio.to_thread(self._machine.server.stop, signal.SIGTERM):
                self._ledger.complain(f"the server stopped with the status {status}")
            await asyncio.to_thread(self._machine.collector.finish)
            self._ledger.balance((self._machine.project.path / "effects").read_text())
        return self._ledger

    async def _watch(self):
        """Returns once there is a problem."""
        while not self._ledger.problems:
            await asyncio.sleep(0.2)
            now_s = time.monotonic()
            if (status := self._machine.server.process.poll()) is not None:
                self._ledger.complain(f"the server ended with the status {status}")
            if now_s > self._began_s + self._plan.seconds_max:
                self._ledger.complain(f"the run is unfinished after {self._plan.seconds_max:g} s")
            for client in self._clients:
                if now_s > (client.waiting_since_s or now_s) + PATIENCE_S:
                    self._ledger.complain(f"{client.request} has no answer after {PATIENCE_S} s")

    async def _rounds(self):
        first = None
        for index in range(1, self._plan.rounds + 1):
            self._goal = self._plan.requests * index // self._plan.rounds
            self._faulting = len(self._decks)
            await asyncio.gather(*map(self._inflict, self._decks), *map(self._ask, self._clients))
            held = await self._rest(first)
            first = first or held
            print(
                f"{time.monotonic() - self._began_s:5.0f} s {self._ledger.requests:9,} requests "
                f"{self._ledger.faults.total():5} faults. The core has {held['memory_kib']:,} KiB, "
                f"and {held['descriptors']} descriptors of its own",
                flush=True,
            )
        for kind in JOBS:  # For the server's stop to meet.
            await self._clients[0].ask(may_vanish=False, kind=kind)

    async def _ask(self, client):
        while self._faulting:
            if not await client.ask():
                await asyncio.sleep(0.01)
            # Past the goal, a trickle is enough for the last faults to meet.
            if _CLIENTS[client.app] == 1 or self._ledger.requests >= self._goal:
                await asyncio.sleep(0.05)
        client.hang_up()

    async def _inflict(self, deck):
        for pause_s, name, fault in deck:
            await asyncio.sleep(pause_s)
            self._ledger.faults[name] += 1
            await fault()
            if self._ledger.requests >= self._goal:
                break
        self._faulting -= 1

    async def _rest(self, first):
        """Waits until nothing is unfinished, and the core holds no more than it did at first."""
        deadline_s, last, changed_s = time.monotonic() + PATIENCE_S / 2, None, 0
        while True:
            await asyncio.sleep(0.25)
            unrest = _find_unrest(await self._machine.status())
            held = await self._machine.measure()
            unrest = unrest or (first and _find_growth(first, held))
            counts = held["descriptors"], held["processes"]
            if unrest or counts != last:
                last, changed_s = counts, time.monotonic()
            elif first or time.monotonic() > changed_s + _QUIET_S:
                break
            if time.monotonic() > deadline_s:
                self._ledger.complain(f"the server does not come to rest: {unrest or held}")
                break
        return held


def _find_unrest(status):
    if status["other_versions"]:
        return f"it still has another version of {status['other_versions'][0]['name']}"
    for app in status["apps"]:
        for each in app["deployments"]:
            is_busy = any(
                replica["running"] or replica["state"] not in ("awake", "parked")
                for replica in each["replicas"]
            )
            if app["state"] != "serving" or each["waiting"] or each["running"] or is_busy:
                return f"{app['name']} is {app['state']}, with {each}"
    return None


def _find_growth(first, held):
    slack = {"descriptors": 0, "processes": 0}
    if not IS_SANITIZED:  # There, LeakSanitizer speaks when the core exits.
        slack["memory_kib"] = _MEMORY_SLACK_KIB
    for name, most in slack.items():
        if held[name] > first[name] + most:
            return f"its {name} grew from {first[name]} to {held[name]}"
    return None
