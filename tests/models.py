"""Puts several `apps/model_app.py` on one machine, and watches what becomes of their replicas."""

import json
import threading
import time
from pathlib import Path

from harness import PATIENCE_S, wait_for
from simgpu import TOY_GPU

# Longer than the planner's guess at a wake, so that it parks rather than stops.
PARKABLE_LOAD_S = 1.2


def model(mebibytes=0, *, load_s=0, host_mebibytes=0, **settings):
    arguments = {"mebibytes": mebibytes, "load_s": load_s, "host_mebibytes": host_mebibytes}
    return {"target": "model_app:build", "args": arguments, **settings}


def write_machine(project, apps, **settings):
    folder = str(Path(__file__).with_name("apps"))
    listed = [
        {"name": name, "route_prefix": f"/{name}", "app_dir": folder, **app}
        for name, app in apps.items()
    ]
    project.write("toy/toy_gpu.py", TOY_GPU)
    project.write("hotdesk.yaml", json.dumps({"apps": listed, **settings}))
    project.env["PYTHONPATH"] = str(project.path / "toy")
    return "hotdesk.yaml"


class Machine:
    def __init__(self, project, apps, *flags, env=None, popen=None, **settings):
        self.project = project
        target = write_machine(project, apps, **settings)
        self.server = project.serve(target, *flags, env=env, **(popen or {}))

    def ask(self, app, query=""):
        return self.server.get(f"/{app}?{query}").json()

    def hold(self, app, gate):
        """Starts a request that runs until `gate` is opened, and returns its future."""
        reply = self.server.later("GET", f"/{app}?gate={gate}")
        wait_for((self.project.path / f"at-{gate}").exists)
        return reply

    def open(self, gate):
        self.project.write(gate, "")

    def deployment(self, app):
        apps = {each["name"]: each for each in self.server.status()["apps"]}
        return apps[app]["deployments"][0]

    def replicas(self, app, state="awake"):
        return [each for each in self.deployment(app)["replicas"] if each["state"] == state]

    def wait_for(self, app, count, state="awake"):
        wait_for(lambda: len(self.replicas(app, state)) == count)

    def events(self, containing=""):
        texts = [event["text"] for event in self.server.status()["events"]]
        return [text for text in texts if containing in text]

    def load(self, app, clients, work_s=0.02, query=""):
        return Load(lambda: self.server.get(f"/{app}?work_s={work_s}&{query}"), clients)


class Load:
    """Clients that each send one request after another for the length of a block. None may fail."""

    def __init__(self, send, clients):
        self.replies = []
        self._send, self._stopping = send, False
        self._threads = [threading.Thread(target=self._run) for _ in range(clients)]

    def _run(self):
        deadline = time.monotonic() + 2 * PATIENCE_S
        while not self._stopping and time.monotonic() < deadline:
            try:
                self.replies.append(self._send())
            except OSError as error:
                self.replies.append(error)
                return

    def pids(self):
        return {reply.json()["pid"] for reply in list(self.replies)}

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, kind, *_):
        self._stopping = True
        for thread in self._threads:
            thread.join()
        assert kind or {getattr(reply, "status", reply) for reply in self.replies} == {200}
