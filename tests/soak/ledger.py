"""What became of each request, by three accounts: its client's, the access log's and the app's."""

import contextlib
import math
import re
import time
from collections import Counter
from dataclasses import dataclass

LOST_STATE = "lost state"  # A fault excuses it as it does a request's failure.
_PROBLEMS_MAX = 20
_DROPPED = re.compile(rb"(\d+) lines were dropped")
_LOGGED = re.compile(rb'"(?:GET|POST) /\S+/(\d+)/\d+/\d+" .* request_id="(\d+)"$', re.M)


@dataclass
class Spell:
    """The time for which a fault may cause some failures of some apps' requests."""

    apps: set
    failures: set
    ended_s: float = math.inf


class Ledger:
    def __init__(self):
        self.outcomes, self.faults, self.problems = Counter(), Counter(), []
        self.killed = set()  # Pids. Their jobs alone may be unfinished.
        self.dropped_lines = 0  # Of standard output, by the server's own warnings.
        self._spells = []
        self._states, self._state_seen_s = set(), 0
        self._must_be_logged, self._logged = bytearray(), bytearray()
        self._partial_line = b""

    @property
    def requests(self):
        return len(self._logged)

    def complain(self, problem):
        if len(self.problems) < _PROBLEMS_MAX:
            self.problems.append(f"{time.strftime('%X')} {problem}")

    def take_number(self):
        self._must_be_logged.append(False)
        self._logged.append(0)
        return self.requests - 1

    def note_reached(self, number):
        """Its client has seen that it reached a deployment."""
        self._must_be_logged[number] = True

    @contextlib.contextmanager
    def excusing(self, apps, failures):
        spell = Spell(set(apps), set(failures))
        self._spells.append(spell)
        try:
            yield
        finally:
            spell.ended_s = time.monotonic()

    def is_excused(self, app, failure, began_s):
        return any(
            spell.ended_s >= began_s and app in spell.apps and failure in spell.failures
            for spell in reversed(self._spells)
        )

    def note_failure(self, what, app, failure, began_s):
        if self.is_excused(app, failure.kind, began_s):
            self.outcomes[str(failure.kind)] += 1
        else:
            self.complain(f"{what} failed, and no fault explains it: {failure}")

    def note_state(self, app, state, began_s):
        """For the one app with a single, fixed replica. `began_s` is when the request was sent."""
        is_lost = self._states and state not in self._states
        if is_lost and not self.is_excused(app, LOST_STATE, min(began_s, self._state_seen_s)):
            self.complain(f"{app} has lost its state, though it was neither killed nor updated")
        self._states.add(state)
        self._state_seen_s = max(began_s, self._state_seen_s)

    def read_access_log(self, piece):
        lines, _, self._partial_line = (self._partial_line + piece).rpartition(b"\n")
        if b"dropped" in lines:
            self.dropped_lines += sum(map(int, _DROPPED.findall(lines)))
        for number, request_id in _LOGGED.findall(lines):
            if number != request_id:
                self.complain(f"request {int(number)} is logged with the id {int(request_id)}")
            self._logged[int(number)] += 1

    def balance(self, effects):
        """Once the server has stopped. `effects` is the text that apps/effects.py has written."""
        self._balance_access_log()
        self._balance_effects(effects)

    def _balance_access_log(self):
        missing = []
        for number, count in enumerate(self._logged):
            if count > 1:
                self.complain(f"request {number} ended {count} times, by the access log")
            elif count < self._must_be_logged[number]:
                missing.append(number)
        if len(missing) > self.dropped_lines:
            self.complain(
                f"the access log lacks {len(missing)} requests, from {missing[0]} on, "
                f"and admits to {self.dropped_lines} dropped lines"
            )

    def _balance_effects(self, effects):
        runs, unfinished = Counter(), Counter()
        for effect, number, pid in map(str.split, effects.splitlines()):
            if effect == "run":
                runs[number] += 1
            elif effect == "begun":
                unfinished[number, pid] += 1
            else:
                unfinished[number, pid] -= 1
                self.outcomes["finished jobs"] += 1
        for number, count in runs.items():
            if count > 1:
                self.complain(f"request {number} is a POST, and ran {count} times")
        for number, pid in +unfinished:
            if int(pid) not in self.killed:
                self.complain(f"the job of request {number} was dropped, and no one killed {pid}")
