"""Replicas fork from a template of libraries, and the audit finds what a fork would break."""

import importlib.util
import json
import os
import random
import re
import signal
import textwrap

import pytest
from harness import open_files, wait_for
from simgpu import TOY_GPU, SimulatedGpus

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
NOTE = """
with open("library-imports", "a") as file:
    file.write("x")
"""
SHARE = "--share-weights"


class Run:
    """Two replicas. `library` is installed, and imported before `code`."""

    def __init__(self, project, code, *flags, library="", **env):
        project.write("site/library-1.dist-info/METADATA", "")
        project.write("site/library.py", f"{textwrap.dedent(library)}\n{NOTE}")
        project.write(
            "main.py", f"import library\ndef report(): ...\n{textwrap.dedent(code)}\n{APP}"
        )
        for name in "OMP_NUM_THREADS", "RAYON_NUM_THREADS", "TOKENIZERS_PARALLELISM":
            project.env.pop(name, None)
        env["PYTHONPATH"] = os.pathsep.join(filter(None, ["site", env.get("PYTHONPATH")]))
        self.server = project.serve("main:app", "--replicas", "2", *flags, env=env)
        deployment = self.server.deployment()
        self.fork_blocker = (
            deployment["not_forked_because"] or deployment["weights_not_shared_because"]
        )
        self.imports = len((project.path / "imports").read_text().split())
        self.library_imports = len((project.path / "library-imports").read_text())
        self.reports = [json.loads(path.read_text()) for path in project.path.glob("report-*")]
        assert len(self.reports) == 2
        assert self.imports == (1 if SHARE in flags and not self.fork_blocker else 2)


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
    "process lock": ("import multiprocessing; kept = multiprocessing.Lock()", "process id"),
    "child": ("import subprocess; subprocess.Popen(['sleep', '300'])", "started a process"),
    "temporary folder": ("import tempfile; tempfile.mkdtemp(dir='.')", "the temporary folder"),
    "exit handler": ("import atexit; atexit.register(int)", "an exit handler"),
    "uuid": ("from uuid import uuid4; ID = uuid4()", "drew a random id"),
    "token": ("import secrets; ID = secrets.randbits(64)", "drew a random id"),
    "pid": ("from os import getpid; PID = getpid()", "read its process id"),
    "clock": ("import time; ID = time.time_ns()", "read the clock"),
    "generator": ("import random, time; kept = random.Random(time.time())", "a random generator"),
    "draw": ("import random; ID = random.random()", "used a global random generator"),
}


@pytest.mark.parametrize(("code", "reason"), HAZARDS.values(), ids=HAZARDS)
def test_a_library_that_is_tied_to_its_process_is_imported_by_each_replica(project, code, reason):
    run = Run(project, "", library=code)
    assert (run.fork_blocker, run.library_imports) == (None, 2)
    run.server.wait_for_log(
        f"each replica imports library for itself, because .*{re.escape(reason)}"
    )


def test_a_module_s_own_state_is_each_replica_s_own(project):
    code = """
        import atexit, os, random, subprocess, tempfile, threading, time, uuid
        own = [uuid.uuid4().hex, random.Random().random(), tempfile.mkdtemp(dir="."), os.getpid()]
        child = subprocess.Popen(["sleep", "300"])
        thread = threading.Thread(target=time.sleep, args=[300], daemon=True)
        thread.start()
        atexit.register(os.rmdir, own[2])

        def report():
            assert (child.poll(), thread.is_alive(), own[3]) == (None, True, os.getpid())
            return own
    """
    run = Run(project, code)
    assert (run.fork_blocker, run.library_imports) == (None, 1)
    assert all(a != b for a, b in zip(*run.reports, strict=True))
    [first, second] = run.reports
    os.kill(first[3], signal.SIGTERM)
    wait_for(lambda: not (project.path / first[2]).exists())
    assert (project.path / second[2]).exists()


def test_an_environment_that_cannot_fork_starts_fresh_processes(project):
    project.write("early/sitecustomize.py", HAZARDS["native thread"][0])
    run = Run(project, "", PYTHONPATH="early")
    assert (run.fork_blocker, run.library_imports) == (
        "its import left a library's threads running",
        2,
    )
    run.server.wait_for_log("runs in fresh processes, which share less memory, because its import")


HARMLESS = {
    "log file": "import logging; logging.basicConfig(filename='log')",
    "devices": "kept = open('/dev/null', 'w'), open('/dev/urandom', 'rb')",
    "copy of standard error": "import os; os.dup(2)",
    "unused executor": "import concurrent.futures as f; pool = f.ThreadPoolExecutor()",
    "finished thread": "import threading; t = threading.Thread(); t.start(); t.join()",
    "finished event loop": "import asyncio; asyncio.run(asyncio.sleep(0))",
    "file held by garbage": "cycle = [open('main.py')]; cycle.append(cycle); del cycle",
    "log record": "logging.warning('it has the pid')",
    "ignored children": "import signal; signal.signal(signal.SIGCHLD, signal.SIG_IGN)",
    "handler set from C": "import ctypes; c = ctypes.CDLL(None); c.signal(17, c.getpid)",
}


def test_what_forks_can_share_leaves_a_library_shared(project):
    assert Run(project, "", library="\n".join(HARMLESS.values())).library_imports == 1


def test_a_progress_bar_does_not_prevent_a_fork(project):
    pytest.importorskip("tqdm")
    assert Run(project, "import tqdm; list(tqdm.tqdm(range(3)))", SHARE).fork_blocker is None


def test_no_fork_imports_in_each_replica(project):
    run = Run(project, "", "--no-fork")
    assert run.fork_blocker == "--no-fork was given"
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
    assert Run(project, code).reports == [[True, "ran"]] * 2


@pytest.mark.parametrize(("is_seeded", "flags"), [(False, []), (False, [SHARE]), (True, [SHARE])])
def test_replicas_draw_different_numbers_unless_the_user_chose_a_seed(project, is_seeded, flags):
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
    run = Run(project, code, "--cpus", "4", *flags, library="import numpy.random")
    assert run.fork_blocker is None
    assert [a == b for a, b in zip(*run.reports, strict=True)] == [is_seeded, is_seeded, True]
    if is_seeded:
        assert run.reports[0][0] == random.Random(1).random()


def needs(package):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"needs {package}")


@pytest.mark.plain
@needs("torch")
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
    run = Run(project, code, "--cpus", "4", SHARE, CUDA_VISIBLE_DEVICES="")
    assert run.fork_blocker is None
    assert [a == b for a, b in zip(*run.reports, strict=True)] == [is_seeded, True]


def test_a_library_that_initialises_cuda_is_not_shared(project):
    project.write("site/toy_gpu.py", TOY_GPU)
    code = "from toy_gpu import device_count as report; report()"
    with SimulatedGpus([4096]) as gpus:
        run = Run(project, "from library import report", library=code, **gpus.env)
        run.server.wait_for_text("that import initialised CUDA")
        assert run.reports == [1, 1]


def test_a_library_that_only_loads_the_driver_is_shared(project):
    project.write("site/toy_gpu.py", TOY_GPU)
    with SimulatedGpus([4096]) as gpus:
        run = Run(project, "from toy_gpu import device_count as report", **gpus.env)
        assert run.server.deployment()["template_pids"]
        assert "for itself" not in run.server.log()
        assert run.reports == [1, 1]


@pytest.mark.plain
@needs("torch")
def test_an_import_may_ask_torch_for_gpus_and_each_replica_sees_only_its_own(project):
    # CUDA's runtime rejects the simulated driver, so the one call that torch makes of it is
    # replaced, by one that also initialises the driver and keeps its first answer.
    project.write("toy/toy_gpu.py", TOY_GPU)
    runtime = """
        import functools, toy_gpu
        from hotdesk.base.import_hooks import after_import

        def replace(driver):
            driver._cuda_getDeviceCount = functools.cache(toy_gpu.device_count)

        after_import("torch._C", replace)
    """
    project.write("toy/sitecustomize.py", runtime)
    code = """
        import os, torch
        from ray import serve

        def look():
            return [torch.cuda.is_available(), torch.cuda.device_count()]

        at_import = look()

        @serve.deployment(num_replicas=2, ray_actor_options={"num_gpus": 1})
        class Model:
            def __init__(self):
                with open(f"saw-{os.environ['CUDA_VISIBLE_DEVICES']}", "w") as file:
                    print(at_import, look(), file=file)

        app = Model.bind()
    """
    project.write("main.py", code)
    with SimulatedGpus([4096, 4096]) as gpus:
        server = project.serve("main:app", env={**gpus.env, "PYTHONPATH": "toy"})
        wait_for(lambda: len(server.replica_pids()) == 2)
        assert server.deployment()["not_forked_because"] is None
        for device in 0, 1:
            saw = project.path / f"saw-{device}"
            assert saw.read_text() == "[True, 1] [True, 1]\n"


ARCH_LIST = """
    import torch
    torch.cuda.get_arch_list()

    def report():
        return torch._C._cuda_isInBadFork()
"""


@pytest.mark.plain
@needs("torch")
def test_an_import_after_which_torch_denies_forks_their_gpu_is_not_forked(project):
    with SimulatedGpus([4096]) as gpus:
        run = Run(project, ARCH_LIST, SHARE, **gpus.env)
    assert run.fork_blocker == "its import made torch refuse CUDA in a fork"
    assert run.reports == [False, False]


@pytest.mark.plain
@needs("torch")
def test_the_same_import_is_forked_where_there_is_no_gpu_to_deny(project):
    assert Run(project, ARCH_LIST, SHARE, CUDA_VISIBLE_DEVICES="").fork_blocker is None


# y = x + x, of one float.
ONNX_MODEL = (
    b'\x08\x07:5\n\x0e\n\x01x\n\x01x\x12\x01y"\x03Add\x12\x01g'
    b"Z\x0f\n\x01x\x12\n\n\x08\x08\x01\x12\x04\n\x02\x08\x01"
    b"b\x0f\n\x01y\x12\n\n\x08\x08\x01\x12\x04\n\x02\x08\x01B\x02\x10\r"
)


@pytest.mark.plain
@needs("onnxruntime")
def test_an_onnxruntime_session_with_threads_is_not_forked(project):
    project.write("model.onnx", ONNX_MODEL)
    code = """
        import numpy, onnxruntime
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 2
        sessions = [onnxruntime.InferenceSession("model.onnx", options)]

        def report():  # It destroys the session, which is when a copy would hang.
            return sessions.pop().run(None, {"x": numpy.ones(1, "float32")})[0].tolist()
    """
    run = Run(project, code, SHARE)
    assert run.fork_blocker == "its import left a library's threads running"
    assert run.reports == [[2.0]] * 2


@pytest.mark.plain
@needs("tokenizers")
@pytest.mark.parametrize("setting", [{}, {"TOKENIZERS_PARALLELISM": "true"}])
def test_a_tokenizer_that_has_run_is_still_parallel_in_each_replica(project, setting):
    code = """
        import os, tokenizers
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, "a"))
        tokenizer.encode_batch(["a", "b"] * 100)

        def report():
            ids = [each.ids for each in tokenizer.encode_batch(["a", "b"] * 100)]
            return [ids == [[0], [1]] * 100, len(os.listdir("/proc/self/task")) > 2]
    """
    run = Run(project, code, "--cpus", "4", SHARE, **setting)
    assert run.fork_blocker == ("its import left a library's threads running" if setting else None)
    assert run.reports == [[True, True]] * 2


@pytest.mark.parametrize(("flags", "at_import"), [([], ""), ([SHARE], "false")])
def test_tokenizers_are_serial_only_in_an_import_that_is_shared(project, flags, at_import):
    code = """
        import os
        at_import = os.getenv("TOKENIZERS_PARALLELISM", "").lower()
        def report(): return [at_import, os.environ.get("TOKENIZERS_PARALLELISM")]
    """
    assert Run(project, code, *flags).reports == [[at_import, None]] * 2


@pytest.mark.parametrize(
    ("cpus", "env", "threads"),
    [("8", {}, ["4", "4"]), ("1", {}, ["1", "1"]), ("8", {"OMP_NUM_THREADS": "3"}, ["3", None])],
)
def test_replicas_share_the_cores_unless_the_user_says_otherwise(project, cpus, env, threads):
    code = "def report(): return [os.getenv('OMP_NUM_THREADS'), os.getenv('RAYON_NUM_THREADS')]"
    assert Run(project, code, "--cpus", cpus, **env).reports == [threads] * 2


def test_a_replica_has_no_socket_of_its_sibling_s_or_its_template_s(puppet):
    server = puppet.serve("--replicas", "2")
    pids = *server.deployment()["template_pids"], *server.replica_pids()
    sockets = [{path for path in open_files(pid) if path.startswith("socket:")} for pid in pids]
    assert all(sockets)
    assert len(set.union(*sockets)) == sum(map(len, sockets))


def test_a_killed_template_harms_no_replica_and_is_imported_again_when_needed(puppet):
    server = puppet.serve()
    [replica] = server.replica_pids()
    os.kill(*server.deployment()["template_pids"], signal.SIGKILL)
    server.wait_for_log("has lost its template")
    assert server.get("/pid").json() == replica
    assert len(puppet.pids("imported")) == 1

    os.kill(replica, signal.SIGKILL)
    assert server.get("/pid").json() != replica
    assert len(puppet.pids("imported")) == 2


def test_a_template_that_dies_before_it_forks_fails_no_request(puppet):
    server = puppet.serve()
    [template] = server.deployment()["template_pids"]
    reply, replica = puppet.hold(server, "a")
    os.kill(template, signal.SIGSTOP)
    os.kill(replica, signal.SIGKILL)
    wait_for(lambda: [each["state"] for each in server.deployment()["replicas"]] == ["starting"])
    os.kill(template, signal.SIGKILL)
    puppet.open("a")
    assert reply.result().status == 200


def test_a_finder_with_no_find_spec_does_not_break_a_probe_for_a_library(project):
    code = """
        import importlib.util, sys
        from starlette.responses import JSONResponse

        class OldFinder:
            def find_module(self, name, path=None): ...

        sys.meta_path.insert(1, OldFinder())
        app = JSONResponse(bool(importlib.util.find_spec("torch")))
    """
    project.write("main.py", code)
    assert project.serve("main:app").get().json() is True
