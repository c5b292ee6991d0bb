"""Works `apps/puppet_app.py`: opens its gates, and reads its journal."""

import re
from pathlib import Path
from urllib.parse import urlencode

from harness import wait_for

TARGET = "puppet_app:app", "--app-dir", str(Path(__file__).with_name("apps"))


class Puppet:
    def __init__(self, project):
        self._project = project
        self._journal = project.write("journal", "")

    def serve(self, *flags, **options):
        return self._project.serve(*TARGET, *flags, **options)

    def start(self, *flags, **options):
        return self._project.start(*TARGET, *flags, **options)

    def open(self, *gates):
        for gate in gates:
            self._project.write(gate, "")

    def close(self, gate):
        (self._project.path / gate).unlink()

    def pids(self, event):
        """The process that noted it, for each time that one has."""
        notes = re.findall(rf"^(\d+) {re.escape(event)}\n", self._journal.read_text(), re.M)
        return [int(pid) for pid in notes]

    def started(self):
        """The names of the requests that have started, in that order."""
        return re.findall(r" started (.*)\n", self._journal.read_text())

    def wait_for(self, event, times=1):
        """Returns the process that noted it for that time."""
        return wait_for(lambda: self.pids(event)[times - 1 :])[0]

    def hold(self, server, name, how="await", method="GET"):
        """Starts a request that lasts until its gate opens. Returns its future and its replica."""
        reply = server.later(method, f"/hold?name={name}&how={how}")
        return reply, self.wait_for(f"started {name}")


def sending(*messages):
    """The path at which the app sends these ASGI messages."""
    return "/send?" + urlencode({"messages": repr(messages)})


def start(status=200, *headers):
    return {"type": "http.response.start", "status": status, "headers": headers}


def body(content=b"", more=False):
    return {"type": "http.response.body", "body": content, "more_body": more}
