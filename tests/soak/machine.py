"""The server under test: its apps, its processes, and the commands that change it."""

import asyncio
import contextlib
import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

from harness import HOTDESK, is_alive, open_files, process_status
from simgpu import TOY_GPU, SimulatedGpus

from soak.collector import Collector

# `left` loads slowly enough to be parked when it must give up the GPU. `right` is stopped.
# `keeper` would be quicker to stop too, but its count is fixed, so it may hold state.
# Arguments are text, as on the command line, so that to deploy them again is no change.
_APPS = {
    "front": {"target": "front:app", "replicas": 2},
    "graph": {"target": "graph:build"},
    "left": {"target": "seat:build", "args": {"load_s": "1.2"}},
    "right": {"target": "seat:build", "args": {"load_s": "0"}},
    "keeper": {"target": "seat:build", "args": {"load_s": "0", "fixed": "1"}},
}
APPS = tuple(_APPS)
_CONNECTED = "03"  # In /proc/net/unix.


def install_apps(project):
    shutil.copytree(Path(__file__).with_name("apps"), project.path, dirs_exist_ok=True)


def log_of(project):
    return next(project.scratch.glob("*.log"))


class Machine:
    def __init__(self, project, on_output):
        self.project, self._gpus = project, SimulatedGpus([4096])
        install_apps(project)
        project.write("toy_gpu.py", TOY_GPU)
        project.write("effects", "")
        project.write("hotdesk.yaml", json.dumps({"max_wait": 1, "apps": list(map(_entry, APPS))}))
        env = {**self._gpus.env, "TMPDIR": str(project.scratch)}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        self.server = project.start("hotdesk.yaml", env=env, **pipes)
        self.collector = Collector(self.server.process, on_output, log_of(project))
        self.server.wait_until_ready()
        self.pid = self.server.process.pid

    async def status(self):
        return await asyncio.to_thread(self.server.status)

    async def pids(self, role):
        """The processes that have the role, each with the app that it serves, if any."""
        if role == "driver":
            return [(pid, None) for pid in self._descendants() if _name(pid) == "hotdesk-driver"]
        status, found = await self.status(), []
        for app in status["apps"] + status["other_versions"]:
            for deployment in app["deployments"]:
                replicas = [replica["pid"] for replica in deployment["replicas"]]
                pids = replicas if role == "replica" else deployment["template_pids"]
                found += [(pid, app["name"]) for pid in pids if pid]
        return found

    @contextlib.contextmanager
    def signals_to(self, pid):
        """Gives a function that signals this process of the server's, and never another's."""
        with contextlib.ExitStack() as stack:
            handle = None
            with contextlib.suppress(ProcessLookupError):
                handle = os.pidfd_open(pid)
                stack.callback(os.close, handle)
            is_ours = handle is not None and pid in self._descendants()

            def send(number):
                with contextlib.suppress(ProcessLookupError):
                    if is_ours:
                        signal.pidfd_send_signal(handle, number)

            yield send

    def deploy_words(self, app):
        settings = _APPS[app]
        words = ["deploy", settings["target"], f"--name={app}", f"--route-prefix=/{app}"]
        words += [f"{key}={value}" for key, value in settings.get("args", {}).items()]
        if "replicas" in settings:
            words.append(f"--replicas={settings['replicas']}")
        return words

    async def command(self, *words, interrupt_after_s=None):
        """Returns None if it succeeds, and otherwise what it said."""
        process = await asyncio.create_subprocess_exec(
            *(HOTDESK, *words),
            cwd=self.project.path,
            env=self.project.env,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
        )
        if interrupt_after_s is not None:
            await asyncio.sleep(interrupt_after_s)
            with contextlib.suppress(ProcessLookupError):
                process.kill()
        _, said = await process.communicate()
        return said.decode(errors="replace")[-600:] if process.returncode else None

    def count_descriptors(self):
        return len(os.listdir(f"/proc/{self.pid}/fd"))

    async def measure(self):
        """What the core holds, less the sockets of the processes that its status accounts for."""
        known = set()
        for role in "replica", "template", "driver":
            known |= {pid for pid, _ in await self.pids(role)}
        return {
            "descriptors": self.count_descriptors() - len(known) - self._count_lines(known),
            "processes": len(set(self._descendants()) - known),
            "memory_kib": process_status(self.pid, "RssAnon"),
        }

    def _count_lines(self, pids):
        """The connections that these keep for their next calls, if they have that many ends."""
        table = map(str.split, Path("/proc/net/unix").read_text(errors="replace").splitlines())
        lines = {
            f"socket:[{row[6]}]"
            for row in table
            if row[5] == _CONNECTED and "hotdesk-calls/" in row[-1]
        }
        ends = 0
        for pid in pids:
            with contextlib.suppress(OSError):
                ends += sum(name.startswith("socket:") for name in open_files(pid))
        return min(ends, len(lines.intersection(open_files(self.pid))))

    def _descendants(self):
        children = {}
        for pid in self.project.pids():
            with contextlib.suppress(OSError):
                children.setdefault(process_status(pid, "PPid"), []).append(pid)
        found = list(children.get(self.pid, []))
        for pid in found:
            found += children.get(pid, [])
        return list(filter(is_alive, found))


def _entry(app):
    return {"name": app, "route_prefix": f"/{app}", **_APPS[app]}


def _name(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/comm").read_text().strip()
