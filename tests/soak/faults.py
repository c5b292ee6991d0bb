"""What goes wrong. Each fault says which failures it may cause; any other is a bug."""

import asyncio
import contextlib
import resource
import signal
import time
from functools import partial

from harness import is_alive

from soak.clients import PATIENCE_S, SPILLED_BYTES, Client
from soak.ledger import LOST_STATE
from soak.machine import APPS

UPDATE = "update"  # Its failure is excused as a request's is.
# A callee's death is an exception in its caller, and so a 500.
_OF_A_DEATH = {500, 502, 503, 1011, "cut", UPDATE, LOST_STATE}
# Together, the second is more than the server may keep for a reader.
_PRINTS, _PRINTED_BYTES = (2, 24), 250_000


class Faults:
    def __init__(self, machine, ledger, chance):
        self._machine, self._ledger, self._chance = machine, ledger, chance
        # Those of a group come one at a time, and the groups overlap.
        self.groups = [
            {
                "kill a replica": partial(self._kill, "replica", _OF_A_DEATH),
                "kill a template": partial(self._kill, "template", {503, UPDATE}),
                "kill a driver helper": partial(self._kill, "driver", set()),
                "stop a replica": partial(self._stop, "replica"),
                "stop a template": partial(self._stop, "template"),
                "stop a driver helper": partial(self._stop, "driver"),
                "run out of descriptors": self._run_out_of_descriptors,
                "run out of disk": self._run_out_of_disk,
                "stall the log reader": self._stall_log_reader,
            },
            {
                "replace an app": self._replace,
                "deploy no change": self._deploy_no_change,
                "deploy a broken app": self._deploy_broken,
                "interrupt a deploy": self._interrupt_deploy,
                "delete an app": self._delete,
            },
        ]

    async def _heal(self, apps):
        """Waits until they answer again."""
        deadline_s = time.monotonic() + PATIENCE_S
        for app in apps:
            client = Client(self._machine.server.port, app, self._ledger, self._chance)
            while not await client.ask(may_vanish=False):
                if time.monotonic() > deadline_s:
                    self._ledger.complain(f"{app} has not recovered after {PATIENCE_S} s")
                    break
                await asyncio.sleep(0.05)
            client.hang_up()

    # ---- Processes ----

    async def _choose(self, role):
        """Returns a pid, or None, and the apps that it serves."""
        found = await self._machine.pids(role)
        pid = self._chance.choice(found)[0] if found else None
        return pid, {app for other, app in found if other == pid and app}

    async def _kill(self, role, failures):
        pid, apps = await self._choose(role)
        if not pid:
            return
        with self._ledger.excusing(apps, failures), self._machine.signals_to(pid) as send:
            if self._chance.random() < 0.5:  # So that more is under way when it dies.
                send(signal.SIGSTOP)
            await asyncio.sleep(self._chance.uniform(0.01, 0.2))
            self._ledger.killed.add(pid)
            send(signal.SIGKILL)
            while is_alive(pid) or pid in dict(await self._machine.pids(role)):
                await asyncio.sleep(0.02)
            await self._heal(apps)

    async def _stop(self, role):
        pid, _ = await self._choose(role)
        if not pid:
            return
        with self._machine.signals_to(pid) as send:
            send(signal.SIGSTOP)
            try:
                await asyncio.sleep(self._chance.uniform(0.05, 1.5))
            finally:
                send(signal.SIGCONT)

    # ---- The core's own limits ----

    async def _spill(self):
        """An upload that needs a file, for which there may now be no room."""
        client = Client(self._machine.server.port, "front", self._ledger, self._chance)
        await client.ask(may_vanish=False, kind="upload", size=SPILLED_BYTES)
        client.hang_up()

    async def _limit(self, which, value, failures):
        before = resource.prlimit(self._machine.pid, which)
        with self._ledger.excusing(APPS, failures):
            resource.prlimit(self._machine.pid, which, (value, before[1]))
            try:
                await asyncio.gather(self._spill(), asyncio.sleep(self._chance.uniform(0.2, 1)))
            finally:
                with contextlib.suppress(ProcessLookupError):
                    resource.prlimit(self._machine.pid, which, before)
            await self._heal(APPS)

    async def _run_out_of_descriptors(self):
        most = self._machine.count_descriptors() - self._chance.randrange(8)
        await self._limit(resource.RLIMIT_NOFILE, most, {500, 503, 507, "cut", UPDATE})

    async def _run_out_of_disk(self):
        await self._limit(resource.RLIMIT_FSIZE, SPILLED_BYTES - 1, {507, "cut", UPDATE})

    # ---- The log's reader ----

    async def _stall_log_reader(self):
        """It reads again only when both pipes are full, and every app has answered since."""
        client = Client(self._machine.server.port, "front", self._ledger, self._chance)
        with self._machine.collector.stalled():
            for _ in range(self._chance.choice(_PRINTS)):
                await client.ask(may_vanish=False, kind="print", size=_PRINTED_BYTES)
            client.hang_up()
            await self._heal(APPS)

    # ---- Updates ----

    async def _require(self, app, *words):
        """Tries until it succeeds, for as long as other faults explain why it does not."""
        while True:
            began_s = time.monotonic()
            if not (error := await self._machine.command(*words)):
                return
            if not self._ledger.is_excused(app, UPDATE, began_s):
                self._ledger.complain(f"`hotdesk {' '.join(words)}` failed: {error}")
                return
            await asyncio.sleep(0.2)

    async def _deploy_no_change(self):
        app = self._chance.choice(APPS)
        await self._require(app, *self._machine.deploy_words(app))

    async def _replace(self):
        app = self._chance.choice(APPS)
        with self._ledger.excusing([app], {LOST_STATE}):
            await self._require(app, *self._machine.deploy_words(app), "--restart")

    async def _deploy_broken(self):
        app = self._chance.choice([app for app in APPS if app != "front"])
        if not await self._machine.command(*self._machine.deploy_words(app), "broken=1"):
            self._ledger.complain(f"a broken version of {app} was deployed")

    async def _interrupt_deploy(self):
        app = self._chance.choice(APPS)
        words = *self._machine.deploy_words(app), "--restart"
        with self._ledger.excusing([app], {LOST_STATE}):  # The update may be quicker.
            await self._machine.command(*words, interrupt_after_s=self._chance.uniform(0, 2))
            await self._heal([app])

    async def _delete(self):
        app = self._chance.choice(APPS)
        with self._ledger.excusing([app], {404, 503, 1012, LOST_STATE}):
            # A try that loses its connection may yet have deleted the app.
            await self._machine.command("stop", app)
            await self._require(app, *self._machine.deploy_words(app))
