"""What became of each request, by three accounts: its client's, the access log's and the app's."""

import contextlib
import math
import re
import time
from collections import Counter
from dataclasses import dataclass

_PROBLEMS_MAX = 20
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
        self._spells = []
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

    def read_access_log(self, piece):
        lines, _, self._partial_line = (self._partial_line + piece).rpartition(b"\n")
        for number, request_id in _LOGGED.findall(lines):
            if number != request_id:
                self.complain(f"request {int(number)} is logged with the id {int(request_id)}")
            self._logged[int(number)] += 1

    def balance(self, runs):
        """Once the server has stopped. `runs` has a line for each run of a POST."""
        for number, count in enumerate(self._logged):
            if count > 1 or count < self._must_be_logged[number]:
                self.complain(f"request {number} ended {count} times, by the access log")
        for number, count in Counter(runs.split()).items():
            if count > 1:
                self.complain(f"request {int(number)} is a POST, and ran {count} times")
