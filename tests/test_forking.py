"""Replicas fork from one import, unless the audit finds something that a fork would break."""

import importlib.util
import json
import os
import random
import signal
import textwrap

import pytest
from harness import open_files, wait_for

# Each replica writes down what the module's `report()` gives there.
APP = """
import inspect, json, os

with open("imports", "a") as file:
    print(os.getpid(), file=file)

async def app(scope, receive, send):
    await receive()
    found = report()
    with open(f"report-{os.getpid()}", "w") as file:
        json.dump(await found if inspect.isawaitable(found) else found, file)
    await send({"type": "lifespan.startup.complete"})
"""


class Run:
    def __init__(self, project, code, *flags, **env):
        project.write("main.py", f"def report(): ...\n{textwrap.dedent(code)}\n{APP}")
        for name in "OMP_NUM_THREADS", "RAYON_NUM_THREADS", "TOKENIZERS_PARALLELISM":
            project.env.pop(name, None)
        self.server = project.serve("main:app", "--replicas", "2", *flags, env=env)
        self.obstacle = self.server.deployment()["not_forked_because"]
        self.imports = len((project.path / "imports").read_text().split())
        self.reports = [json.loads(path.read_text()) for path in project.path.glob("report-*")]
        assert len(self.reports) == 2
        assert self.imports == (2 if self.obstacle else 1)


HAZARDS = {
    "thread": (
        "import threading, time; threading.Thread(target=time.sleep, args=[300], name='t').start()",
        "left the thread 't' running",
    ),
    "used executor": (
        "import concurrent.futures as f; pool = f.ThreadPoolExecutor(); pool.submit(int).result()",
        "left the thread 'ThreadPoolExecutor-0_0' running",
    ),
    "native thread": (
        """
        import ctypes
        libc = ctypes.CDLL(None)
        libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.pause, None)
        """,
        "left a library's threads running",
    ),
    "event loop": ("import asyncio; loop = asyncio.new_event_loop()", "made an event loop"),
    "socket": ("import socket; kept = socket.socket()", "left a socket open"),
    "file being read": ("kept = open('main.py')", "main.py open"),
    "file being written": ("kept = open('out', 'w')", "out open"),
    "pipe": ("import os; os.pipe()", "left pipe:"),
    "shared mapping": ("import mmap; kept = mmap.mmap(-1, 4096)", "mapped shared memory"),
    "process lock": ("import multiprocessing; kept = multiprocessing.Lock()", "shared memory"),
}


@pytest.mark.parametrize(("code", "reason"), HAZARDS.values(), ids=HAZARDS)
def test_a_hazard_makes_replicas_fresh_processes(project, code, reason):
    run = Run(project, code)
    assert reason in run.obstacle
    run.server.wait_for_log("runs in fresh processes, which share less memory, because its import")
    assert run.server.stop() == 0


HARMLESS = {
    "log file": "import logging; logging.basicConfig(filename='log')",
    "devices": "kept = open('/dev/null', 'w'), open('/dev/urandom', 'rb')",
    "copy of standard error": "import os; os.dup(2)",
    "unused executor": "import concurrent.futures as f; pool = f.ThreadPoolExecutor()",
    "finished thread": "import threading; t = threading.Thread(); t.start(); t.join()",
    "finished event loop": "import asyncio; asyncio.run(asyncio.sleep(0))",
    "file held by garbage": "cycle = [open('main.py')]; cycle.append(cycle); del cycle",
    "ignored children": "import signal; signal.signal(signal.SIGCHLD, signal.SIG_IGN)",
    "handler set from C": "import ctypes; c = ctypes.CDLL(None); c.signal(17, c.getpid)",
}


@pytest.mark.parametrize("code", HARMLESS.values(), ids=HARMLESS)
def test_what_copies_can_share_does_not_prevent_a_fork(project, code):
    assert Run(project, code).obstacle is None


def test_a_progress_bar_does_not_prevent_a_fork(project):
    pytest.importorskip("tqdm")
    assert Run(project, "import tqdm; list(tqdm.tqdm(range(3)))").obstacle is None


def test_no_fork_imports_in_each_replica(project):
    run = Run(project, "", "--no-fork")
    assert run.obstacle == "--no-fork was given"
    os.kill(run.server.replica_pids()[0], signal.SIGKILL)
    wait_for(lambda: len(list(project.path.glob("report-*"))) == 3)
    assert len((project.path / "imports").read_text().split()) == 3


def test_a_loop_that_the_import_keeps_is_the_one_that_serves(project):
    code = """
        import asyncio
        loop = asyncio.get_event_loop()
        task = loop.create_task(asyncio.sleep(0, "ran"))

        async def report():
            return [loop is asyncio.get_running_loop(), await task]
    """
    run = Run(project, code)
    assert run.obstacle == "its import made an event loop"
    assert run.reports == [[True, "ran"]] * 2


@pytest.mark.parametrize("is_seeded", [False, True])
def test_replicas_draw_different_numbers_unless_the_user_chose_a_seed(project, is_seeded):
    pytest.importorskip("numpy")
    code = f"""
        import random, numpy.random
        if {is_seeded}:
            random.seed(1), numpy.random.seed(1)
        numpy.ones((300, 300)) @ numpy.ones((300, 300))

        def report():
            product = numpy.ones((300, 300)) @ numpy.ones((300, 300))
            return [random.random(), numpy.random.random(), product[0, 0]]
    """
    run = Run(project, code, "--cpus", "4")
    assert run.obstacle is None
    assert [a == b for a, b in zip(*run.reports, strict=True)] == [is_seeded, is_seeded, True]
    if is_seeded:
        assert run.reports[0][0] == random.Random(1).random()


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="torch is not installed")
@pytest.mark.parametrize("is_seeded", [False, True])
def test_torch_forks_after_it_has_used_its_threads(project, is_seeded):
    code = f"""
        import torch
        if {is_seeded}:
            torch.manual_seed(1)
        torch.ones(1 << 20).exp().sum()

        def report():
            return [torch.rand(4).tolist(), torch.ones(1 << 20).sum().item()]
    """
    run = Run(project, code, "--cpus", "4", CUDA_VISIBLE_DEVICES="")
    assert run.obstacle is None
    assert [a == b for a, b in zip(*run.reports, strict=True)] == [is_seeded, True]


@pytest.mark.parametrize("setting", [{}, {"TOKENIZERS_PARALLELISM": "false"}])
def test_tokenizers_are_serial_until_the_fork(project, setting):
    code = """
        import os
        at_import = os.environ["TOKENIZERS_PARALLELISM"].lower()
        def report(): return [at_import, os.environ.get("TOKENIZERS_PARALLELISM")]
    """
    expected = ["false", setting.get("TOKENIZERS_PARALLELISM")]
    assert Run(project, code, **setting).reports == [expected] * 2


@pytest.mark.parametrize(
    ("cpus", "env", "threads"),
    [("8", {}, ["4", "4"]), ("1", {}, ["1", "1"]), ("8", {"OMP_NUM_THREADS": "3"}, ["3", None])],
)
def test_replicas_share_the_cores_unless_the_user_says_otherwise(project, cpus, env, threads):
    code = "def report(): return [os.getenv('OMP_NUM_THREADS'), os.getenv('RAYON_NUM_THREADS')]"
    assert Run(project, code, "--cpus", cpus, **env).reports == [threads] * 2


def test_a_replica_has_no_socket_of_its_sibling_s_or_its_template_s(puppet):
    server = puppet.serve("--replicas", "2")
    pids = puppet.wait_for("imported"), *server.replica_pids()
    sockets = [{path for path in open_files(pid) if path.startswith("socket:")} for pid in pids]
    assert all(sockets)
    assert len(set.union(*sockets)) == sum(map(len, sockets))


def test_a_killed_template_harms_no_replica_and_is_imported_again_when_needed(puppet):
    server = puppet.serve()
    [replica] = server.replica_pids()
    os.kill(puppet.wait_for("imported"), signal.SIGKILL)
    server.wait_for_log("has lost its template")
    assert server.get("/pid").json() == replica
    assert len(puppet.pids("imported")) == 1

    os.kill(replica, signal.SIGKILL)
    assert server.get("/pid").json() != replica
    assert len(puppet.pids("imported")) == 2


def test_a_template_that_dies_with_an_order_unfilled_fails_no_request(puppet):
    server = puppet.serve()
    template = puppet.wait_for("imported")
    reply, replica = puppet.hold(server, "a")
    os.kill(template, signal.SIGSTOP)
    os.kill(replica, signal.SIGKILL)
    wait_for(lambda: [each["state"] for each in server.deployment()["replicas"]] == ["starting"])
    os.kill(template, signal.SIGKILL)
    puppet.open("a")
    assert reply.result().status == 200
