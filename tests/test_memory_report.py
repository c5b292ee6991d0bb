"""`hotdesk status --memory`. The GPU driver is simulated."""

import json
import os
import re
import socket
import threading
from pathlib import Path
from urllib.parse import quote

import pytest
from harness import PATIENCE_S, wait_for
from models import PARKABLE_LOAD_S, Machine, model
from simgpu import CONTEXT_MIB, SimulatedGpus

MIB = 1 << 20
NO_SUCH_PID = 1 << 23  # Above the kernel's greatest.

APP = """
import library, mmap, os, subprocess, sys
from ray import serve

HOLD = "import signal; held = b'c' * (40 << 20); print(flush=True); signal.pause()"


@serve.deployment(ray_actor_options={"num_cpus": 0})
class Model:
    def __init__(self):
        with open("weights.bin", "rb") as file:
            self.weights = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        self.weights.find(b"absent")
        self.heap = b"h" * (30 << 20)

    async def __call__(self, request):
        if shell := request.query_params.get("shell"):
            child = subprocess.Popen(
                ["sh", "-c", shell, sys.executable, HOLD], stdout=subprocess.PIPE
            )
            child.stdout.readline()
        return os.getpid()


app = Model.bind()
"""


def serve(project, *flags):
    project.write("weights.bin", b"w" * (100 * MIB))
    project.write("main.py", APP)
    project.write("site/library-1.dist-info/METADATA", "")
    project.write("site/library.py", "TABLE = b'i' * (60 << 20)")
    return project.serve("main:app", *flags, env={"PYTHONPATH": "site"})


def report(project):
    done = project.hotdesk("status", "--memory", "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def mib(row, column):
    return row[f"{column}_bytes"] / MIB


def kernel_pss_bytes(project):
    rollups = "".join(Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in project.pids())
    return 1024 * sum(map(int, re.findall(r"^Pss: +(\d+)", rollups, re.M)))


def all_rows(memory):
    for deployment in memory["deployments"]:
        yield from [deployment["shared"], *deployment["replicas"]]
    yield from [*memory["templates"], memory["hotdesk"], memory["other"]]


@pytest.mark.parametrize("replicas", [1, 3])
@pytest.mark.plain
def test_weights_and_libraries_are_shared_and_a_constructors_heap_is_not(project, replicas):
    serve(project, "--replicas", str(replicas))
    memory = report(project)
    (deployment,), (template,) = memory["deployments"], memory["templates"]

    assert mib(deployment["shared"], "weights") == pytest.approx(100, abs=1)
    assert mib(deployment["shared"], "libraries") > 0
    assert 60 < mib(deployment["shared"], "heap") + mib(template, "heap") < 110
    assert len(deployment["replicas"]) == replicas
    for replica in deployment["replicas"]:
        assert 30 < mib(replica, "heap") < 55
        assert replica["weights_bytes"] == replica["gpu_bytes"] == 0
        assert mib(replica, "rss") > 190


@pytest.mark.plain
def test_the_rows_add_up_to_the_kernels_total_with_what_replicas_have_started(project):
    server = serve(project, "--replicas", "2")
    python = '"$0" -c "$1"'
    child, orphan, daemon = f"exec {python}", f"{python} &", f"setsid {python} &"
    for shell in child, orphan, daemon:
        server.get(f"/?shell={quote(shell)}").json()
    wait_for(lambda: report(project)["other"]["pids"])  # The daemon's shell has ended.

    memory = report(project)
    assert memory["total"]["host_bytes"] == pytest.approx(kernel_pss_bytes(project), rel=0.05)
    assert memory["total"]["host_bytes"] == sum(row["host_bytes"] for row in all_rows(memory))
    assert sorted(pid for row in all_rows(memory) for pid in row.get("pids", [])) == sorted(
        project.pids()
    )
    replicas = memory["deployments"][0]["replicas"]
    assert sum(len(replica["pids"]) for replica in replicas) == 4
    assert sum(mib(replica, "heap") for replica in replicas) > 2 * 30 + 2 * 40
    assert 40 < mib(memory["other"], "heap") < 60
    assert server.process.pid in memory["hotdesk"]["pids"]


@pytest.mark.plain
def test_gpu_memory_is_each_replicas_on_all_its_gpus(project):
    gpus = SimulatedGpus([4096] * 3)
    apps = {"half": model(500, num_gpus=0.5, replicas=2), "two": model(700, num_gpus=2)}
    Machine(project, {**apps, "cpu": model()}, env=gpus.env)

    memory = report(project)
    held = [[mib(row, "gpu") for row in each["replicas"]] for each in memory["deployments"]]
    assert held == [[500 + CONTEXT_MIB] * 2, [2 * (700 + CONTEXT_MIB)], [0]]
    assert mib(memory["total"], "gpu") == sum(map(sum, held))
    assert mib(memory["total"], "host") < 500
    wait_for(lambda: not report(project)["other"]["pids"])  # A template may be preloading.
    assert "and 800 MiB of GPU memory" in project.hotdesk("status", "--memory").stdout


def test_replicas_in_one_process_have_one_row(project):
    gpus = SimulatedGpus([4096])
    apps = {"a": model(500, num_gpus=0.5, replicas=2)}
    Machine(project, apps, "--replicas-per-process", "2", env=gpus.env)
    (row,) = report(project)["deployments"][0]["replicas"]
    assert (len(row["numbers"]), mib(row, "gpu")) == (2, 2 * 500 + CONTEXT_MIB)


def test_a_parked_replica_holds_no_gpu_memory(project):
    gpus = SimulatedGpus([4096])
    slow = model(500, load_s=PARKABLE_LOAD_S, num_gpus=1, min_replicas=0, max_replicas=1)
    machine = Machine(project, {"a": slow, "b": slow}, env=gpus.env)
    machine.ask("a")
    machine.ask("b")

    (parked,), (awake,) = (each["replicas"] for each in report(project)["deployments"])
    assert (parked["state"], mib(parked, "gpu")) == ("parked", 0)
    assert (awake["state"], mib(awake, "gpu")) == ("awake", 500 + CONTEXT_MIB)


def ask_about(project, status, *flags):
    """Runs the command against a stand-in server with this /status."""
    folder = project.scratch / "stand-in"
    folder.mkdir(mode=0o700, exist_ok=True)
    path = folder / next((project.scratch / "run").iterdir()).name
    with socket.create_server(str(path), family=socket.AF_UNIX) as listener:
        listener.settimeout(PATIENCE_S)

        def answer():
            with listener.accept()[0] as connection:
                connection.recv(1024)
                connection.sendall(b"HTTP/1.0 200 OK\r\n\r\n" + json.dumps(status).encode())

        threading.Thread(target=answer).start()
        done = project.hotdesk(
            "status", "--memory", *flags, env={"HOTDESK_RUNTIME_DIR": str(folder)}
        )
    path.unlink()
    return done


def test_a_process_that_is_named_twice_counts_once_and_one_that_has_gone_not_at_all(project):
    status = serve(project).status()
    (deployment,) = deployments = status["apps"][0]["deployments"]
    replica = {**deployment["replicas"][0], "gpu_bytes": 800 * MIB}
    deployment["replicas"] = [
        replica,
        {**replica, "number": 2},
        {**replica, "number": 3, "pid": NO_SUCH_PID},
        {**replica, "number": 4, "pid": None},
    ]
    deployments.append({**deployment, "name": "Other", "replicas": []})

    memory = json.loads(ask_about(project, status, "--json").stdout)
    assert [row["numbers"] for row in memory["deployments"][0]["replicas"]] == [[1, 2]]
    assert [row["deployments"] for row in memory["templates"]] == [
        ["default/Model", "default/Other"]
    ]
    assert mib(memory["total"], "gpu") == 800
    table = ask_about(project, status).stdout
    for words in "replicas 1, 2 ", "of default/Model and 1 more", "and 400 MiB of GPU memory":
        assert words in table

    done = ask_about(project, {**status, "pid": NO_SUCH_PID})
    assert (done.returncode, done.stdout) == (1, "")
    assert "cannot read the memory of the server" in done.stderr


@pytest.mark.plain
def test_the_table_has_the_costs_and_the_budget(project):
    serve(project, "--replicas", "2", "--memory", "2GiB")
    table = project.hotdesk("status", "--memory").stdout
    assert re.search(r"^default/Model, shared +\S+ +100 +\d+ +\d+ +-$", table, re.M), table
    assert len(re.findall(r"^  replica \d+ +\S+ +- +[345]\d ", table, re.M)) == 2
    assert "of a budget of 2 GiB, set by --memory" in table
    assert "Each replica of default/Model costs" in table


def test_with_no_setting_the_budget_is_the_machines_or_the_cgroups(project):
    Machine(project, {"a": model()})
    budget = wait_for(lambda: report(project)["budget"])
    assert budget["source"] in {"machine", "cgroup"}
    assert 0 < budget["bytes"] < os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def test_processes_may_end_while_they_are_read(project):
    server = serve(project)
    server.get(f"/?shell={quote('echo; for i in $(seq 2000); do sleep 0.001; done')}").json()
    for _ in range(10):
        memory = report(project)
        assert memory["total"]["host_bytes"] == sum(row["host_bytes"] for row in all_rows(memory))
        assert not memory["unreadable_pids"]
