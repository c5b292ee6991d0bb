"""A Serve app whose versions can be told apart, and clients that keep it busy meanwhile."""

import contextlib
import itertools
import subprocess
import threading

import yaml
from harness import HOTDESK, wait_for

APP = """
import asyncio, os, time
from pathlib import Path
from ray import serve

VERSION = {version!r}
{at_import}

@serve.deployment(ray_actor_options={{"num_cpus": 0, "num_gpus": {gpus}}}, max_ongoing_requests=1,
                  max_constructor_retry_count=1)
class Model:
    def __init__(self):
        self.config = None
        {constructor}

    def reconfigure(self, config):
        if config == "bad in the end":
            Path("configuring").touch()
            while not Path("go").exists():
                time.sleep(0.005)
        if config in ("bad", "bad in the end"):
            raise ValueError("no such threshold")
        if config == "fatal":
            os._exit(1)
        if config == "endless":
            time.sleep(3600)
        self.config = config

    async def __call__(self, request):
        if gate := request.query_params.get("gate"):
            Path(f"at-{{gate}}").touch()
            while not Path(gate).exists():
                await asyncio.sleep(0.005)
        if other := request.query_params.get("calls"):
            return await self.wait(request.query_params.get("until"), *other.split(","))
        return {{"version": VERSION, "pid": os.getpid(), "config": self.config}}

    async def wait(self, gate, *others):
        if others:
            return await serve.get_app_handle(others[0]).wait.remote(gate, *others[1:])
        Path(f"at-{{gate}}").touch()
        while gate and not Path(gate).exists():
            await asyncio.sleep(0.005)
        return VERSION

app = Model.bind()
"""
FAILS = "raise RuntimeError('the weights are corrupt')"
AWAITS_FILE = "Path('loading').touch()\n        while not Path('go').exists(): time.sleep(0.005)"


def write_app(project, version, *, module="model", constructor="pass", at_import="", gpus=0):
    text = APP.format(version=version, constructor=constructor, at_import=at_import, gpus=gpus)
    project.write(f"{module}.py", text)


def write_config(project, *, name="serve.yaml", **apps):
    """Each app is in the module of its name, below the route of its name."""
    applications = [
        {
            "name": app,
            "route_prefix": f"/{app}",
            "import_path": f"{app}:app",
            "deployments": [{"name": "Model", **options}],
        }
        for app, options in apps.items()
    ]
    project.write(name, yaml.safe_dump({"applications": applications}))


def deploy(project, *arguments):
    """Requires success, and returns what became of each app."""
    done = project.hotdesk("deploy", *arguments)
    assert done.returncode == 0, done.stderr
    lines = (line.partition(",")[0].split(": ") for line in done.stdout.splitlines())
    return dict(lines)


def fail_to_deploy(project, *arguments):
    done = project.hotdesk("deploy", *arguments)
    assert (done.returncode, done.stdout) == (1, ""), done.stderr
    return done.stderr


def begin(project, *arguments, cwd=None):
    """Starts a command, and returns its `Popen`."""
    return subprocess.Popen(
        [HOTDESK, *arguments],
        cwd=cwd or project.path,
        env=project.env,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def wait_for_one_version(server):
    wait_for(lambda: not server.status()["other_versions"])


@contextlib.contextmanager
def traffic(server, path="/", clients=3):
    """Sends POSTs, which are never retried, and yields a list of each client's answers.

    Any request that fails, fails the test."""
    answers, failures, is_over = [[] for _ in range(clients)], [], threading.Event()

    def keep_asking(mine):
        try:
            while not is_over.wait(0.005):
                mine.append(server.post(path).json())
            mine.append(server.post(path).json())
        except Exception as error:
            failures.append(error)

    threads = [threading.Thread(target=keep_asking, args=[mine]) for mine in answers]
    for thread in threads:
        thread.start()
    try:
        wait_for(lambda: all(answers) or failures)
        yield answers
    finally:
        is_over.set()
        for thread in threads:
            thread.join()
    assert not failures


def versions_seen(answers):
    """Returns the sequence of versions that answered. Every client must have seen the same."""
    (seen,) = {
        tuple(version for version, _ in itertools.groupby(each["version"] for each in mine))
        for mine in answers
    }
    return list(seen)
