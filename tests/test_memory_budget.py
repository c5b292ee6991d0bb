"""Only what fits in host memory is started, and growth is met before the kernel meets it."""

import contextlib
import itertools
import json
import re
from pathlib import Path

import cgroups
import pytest
from harness import PATIENCE_S, is_alive, request, wait_for
from models import PARKABLE_LOAD_S, Machine, model, write_machine
from simgpu import SimulatedGpus
from updating import begin
from websockets.exceptions import ConnectionClosed
from websockets.sync import client

pytestmark = pytest.mark.plain  # A sanitizer multiplies what a process takes.


def mebibytes(pids, key="Pss"):
    total = 0
    for pid in pids:
        with contextlib.suppress(OSError, TypeError):
            total += int(
                re.search(rf"{key}: +(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text())[1]
            )
    return total >> 10


def peak_until(project, condition):
    """A sum is not of one instant, and may have a replica and its successor. So two must agree."""
    seen = [mebibytes(project.pids())]
    wait_for(lambda: seen.append(mebibytes(project.pids())) or condition())
    return max(map(min, itertools.pairwise(seen)))


def most_seen(server):
    """Of any one deployment, in mebibytes, as the core has it."""
    page = request(server.admin_port, "GET", "/metrics").text
    return max(map(float, re.findall(r"hotdesk_replicas_memory_bytes{.*} (\S+)", page))) / 2**20


@pytest.fixture
def cgroup():
    """A group below this process's own, limited to 700 MiB, and a function that joins it."""
    with contextlib.ExitStack() as stack:
        try:
            group = stack.enter_context(cgroups.limited_to(700))
        except OSError as error:
            pytest.skip(f"this machine allows no memory cgroup: {error}")
        yield group.join


def test_six_of_ten_fit_and_it_says_so_with_the_figures_and_the_remedy(project):
    machine = Machine(project, {"a": model(host_mebibytes=200, replicas=10)}, "--memory", "1450MiB")
    assert len(machine.deployment("a")["replicas"]) == 6
    said = r"it has 6 of its 10 replicas. Each takes 2\d\d MiB .* budget of 1.42 GiB .* --memory"
    assert re.search(said, project.hotdesk("status").stdout)
    machine.server.wait_for_log(said)
    with machine.load("a", clients=12) as load:
        wait_for(lambda: len(load.pids()) == 6)


@pytest.mark.parametrize("is_shared", [False, True])
def test_when_not_even_one_fits_it_is_an_error_at_start(project, is_shared):
    target = write_machine(project, {"a": model(host_mebibytes=200, share_weights=is_shared)})
    said = project.refuse(target, "--memory", "150MiB")
    assert re.search(r"a/Model needs 2\d\d MiB of host memory .* budget is 150 MiB. Raise", said)


def test_replicas_that_grow_under_their_first_requests_ramp_up(project):
    machine = Machine(project, {"a": model(replicas=10)}, "--memory", "700MiB")
    assert machine.events("keeps some replicas from requests")

    def has_settled():
        """Each replica that stays has answered, and the others have exited."""
        pids = {each["pid"] for each in machine.deployment("a")["replicas"]}
        return len(pids) >= 3 and len(load.replies) > 200 and pids == load.pids()

    with machine.load("a", clients=20, query="workspace=150") as load:
        peak = peak_until(project, has_settled)
    assert peak <= 700
    assert len(load.pids()) <= 4


def test_constructors_that_take_more_than_they_keep_take_turns(project):
    project.write(
        "main.py",
        """
        import time
        from ray import serve

        @serve.deployment(num_replicas=4)
        class Converts:
            def __init__(self):
                checkpoint = b"w" * (100 << 20)
                time.sleep(0.3)

        app = Converts.bind()
        """,
    )
    server = project.start("main:app", "--memory", "250MiB")
    assert peak_until(project, lambda: "ready at" in server.log()) <= 250
    assert len(server.replica_pids()) == 4


def test_the_processes_that_a_replica_starts_count_as_part_of_it(project):
    project.write(
        "main.py",
        """
        import subprocess, sys
        from ray import serve

        ENGINE = "weights = b'w' * (100 << 20); print(flush=True); input()"

        @serve.deployment(num_replicas=4)
        class Front:
            def __init__(self):
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
                self.engine = subprocess.Popen([sys.executable, "-c", ENGINE], **pipes)
                self.engine.stdout.readline()

        app = Front.bind()
        """,
    )
    server = project.serve("main:app", "--memory", "300MiB")
    server.wait_for_log(r"it has 2 of its 4 replicas. Each takes 1\d\d MiB")


def test_a_cgroups_limit_is_the_budget(cgroup, project):
    machine = Machine(project, {"a": model(replicas=10)}, popen={"preexec_fn": cgroup})
    with machine.load("a", clients=20, query="workspace=150") as load:
        wait_for(lambda: len(load.pids()) >= 3 and len(load.replies) > 200)
    budgets = []

    def has_replaced_three():
        budgets.append(machine.server.status()["memory_budget"]["bytes"] >> 20)
        return len(machine.events("it has grown by")) >= 3

    with machine.load("a", clients=20, query="workspace=150&leak=3"):
        wait_for(has_replaced_three)
    assert not machine.events("was killed")
    assert 650 < min(budgets) <= max(budgets) <= 700  # Though replicas came and went.


def test_the_kernel_kills_the_replica_that_grows_and_not_the_largest(cgroup, project):
    apps = {"large": model(host_mebibytes=450), "greedy": model()}
    machine = Machine(project, apps, popen={"preexec_fn": cgroup})
    large = machine.ask("large")["pid"]
    score = Path(f"/proc/{machine.ask('greedy')['pid']}/oom_score_adj")
    wait_for(lambda: score.read_text() != "1000\n")
    wait_for(lambda: machine.ask("greedy", "leak=2&work_s=0.02") and score.read_text() == "1000\n")
    machine.server.post("/greedy?scratch=400")
    assert machine.ask("large")["pid"] == large


def test_data_that_fits_is_kept_beside_a_leak_and_through_a_large_request(project):
    machine = Machine(project, {"index": model(), "leaky": model()}, "--memory", "400MiB")
    for _ in range(12):
        machine.ask("index", "leak=20")

    held = machine.server.later("GET", "/index?scratch=200&gate=scratch")
    wait_for(lambda: most_seen(machine.server) > 400)
    machine.open("scratch")
    assert held.result().status == 200

    with machine.load("leaky", clients=1, work_s=0.005, query="leak=2") as load:
        wait_for(lambda: len(load.pids()) >= 3)
    assert machine.ask("index")["calls"] == 14


def test_the_count_comes_back_after_one_large_request(project):
    machine = Machine(project, {"a": model(replicas=3)}, "--memory", "400MiB")
    held = machine.server.later("GET", "/a?scratch=250&gate=scratch")
    wait_for(lambda: machine.events("it has 1 of its 3 replicas"))
    machine.open("scratch")
    first = held.result().json()["pid"]
    machine.wait_for("a", 3)
    with machine.load("a", clients=6) as load:
        wait_for(lambda: len(load.pids()) == 3)
    assert first in load.pids()


def test_a_leaking_replica_is_replaced_and_its_neighbour_is_not(project):
    apps = {"leaky": model(replicas=2), "sound": model(host_mebibytes=100)}
    machine = Machine(project, apps, "--memory", "600MiB")
    with machine.load("sound", 2) as sound, machine.load("leaky", 8, query="leak=3") as leaky:
        peak = peak_until(project, lambda: len(leaky.pids()) >= 6)
    assert peak <= 600
    assert len(sound.pids()) == 1
    assert machine.events("leaky/Model replaces a replica: it has grown by")


@pytest.mark.parametrize("leak", ["leak", "leak_shared", "leak_file"])
def test_a_replica_that_outgrows_the_whole_budget_has_a_successor(project, leak):
    machine = Machine(project, {"a": model()}, "--memory", "150MiB")
    first = machine.ask("a", f"{leak}=160")["pid"]
    wait_for(lambda: machine.ask("a")["pid"] != first)
    assert not machine.events("waits for a/Model")


def test_an_open_websocket_neither_hides_a_leak_nor_keeps_the_successor_out(project):
    project.write(
        "main.py",
        """
        import os
        from fastapi import FastAPI, WebSocket

        app, leaked = FastAPI(), []
        app.get("/")(lambda: os.getpid())
        app.post("/")(lambda: leaked.append(b"l" * (300 << 20)))

        @app.websocket("/")
        async def listen(socket: WebSocket):
            await socket.accept()
            await socket.receive()
        """,
    )
    server = project.serve("main:app", "--memory", "300MiB")
    url = f"ws://127.0.0.1:{server.port}/"
    with client.connect(url, proxy=None, open_timeout=PATIENCE_S) as socket:
        first = server.get("/").json()
        assert server.post("/").status == 200
        wait_for(lambda: server.get("/").json() != first)
        with pytest.raises(ConnectionClosed):
            socket.recv(PATIENCE_S)


def test_an_idle_replica_that_would_free_little_is_left_alone(project):
    apps = {"idle": model(host_mebibytes=200, replicas=3, share_weights=True), "leaky": model()}
    machine = Machine(project, apps, "--memory", "400MiB")
    with machine.load("leaky", clients=1, query="leak=1") as load:
        wait_for(lambda: len(load.pids()) >= 2)
    assert not machine.events("idle/Model stops")


def test_parked_replicas_go_first_and_then_idle_ones_and_their_templates(project):
    gpus = SimulatedGpus([4096])
    on_gpu = model(10, load_s=PARKABLE_LOAD_S, num_gpus=1, min_replicas=0, max_replicas=1)
    apps = {"parked": on_gpu, "idle": on_gpu, "leaky": model()}
    machine = Machine(project, apps, "--memory", "700MiB", env=gpus.env)
    machine.ask("parked"), machine.ask("idle")
    assert gpus.parked()
    with machine.load("leaky", clients=2, query="leak=2"):
        wait_for(lambda: machine.events("it has grown by"))
    steps = "parked/Model stops|an idle replica|templates with no replica|it has grown by"
    seen = re.findall(steps, "\n".join(machine.events()))
    assert list(dict.fromkeys(seen)) == steps.split("|")
    assert machine.ask("idle")["calls"] == 1


def test_max_memory_replaces_a_replica_far_below_the_budget(project):
    machine = Machine(project, {"a": model(max_memory="100MiB")})
    first = machine.ask("a", "leak=20")["pid"]
    assert machine.ask("a", "leak=120")["pid"] == first
    wait_for(lambda: not is_alive(first))
    assert machine.ask("a")["calls"] == 1
    assert machine.events("and max_memory is 100 MiB")


def test_a_successor_is_watched_from_its_first_requests(project):
    machine = Machine(project, {"a": model(max_memory="50MiB")})
    with machine.load("a", clients=1, query="leak=10") as load:
        wait_for(lambda: len(load.pids()) >= 5)
    assert max(reply.json()["calls"] for reply in load.replies) <= 15


def test_a_hundred_replacements_fail_no_request_and_leave_the_core_flat(project):
    machine = Machine(project, {"a": model(replicas=2)}, "--max-requests", "3")
    core = [machine.server.process.pid]
    with machine.load("a", clients=4, work_s=0, query="leak=5") as load:
        wait_for(lambda: len(load.pids()) >= 20)
        before = mebibytes(core, "Anonymous")
        wait_for(lambda: len(load.pids()) >= 100)
    assert mebibytes(core, "Anonymous") <= before + 1
    assert max(reply.json()["calls"] for reply in load.replies) == 3


def test_a_shortage_is_told_in_processes_where_replicas_share_them(project):
    app = model(host_mebibytes=100, replicas=6, replicas_per_process=2)
    machine = Machine(project, {"a": app}, "--memory", "560MiB")
    assert len(machine.replicas("a")) == 4
    assert "it has 2 of its 3 processes" in machine.deployment("a")["waits_because"]


def test_an_import_that_takes_most_of_the_budget_is_not_counted_again_as_its_replica(project):
    app = """
        import os, time
        from fastapi import FastAPI

        weights = b"w" * ({mebibytes} << 20)
        while os.path.exists("hold"):
            time.sleep(0.01)
        app = FastAPI()
        app.get("/")(lambda: {mebibytes})
    """
    project.write("large.py", app.format(mebibytes=290))
    project.write("small.py", app.format(mebibytes=0))
    apps = [{"name": n, "target": f"{n}:app", "route_prefix": f"/{n}"} for n in ("large", "small")]
    project.write("hotdesk.yaml", json.dumps({"apps": apps}))
    server = project.serve("hotdesk.yaml", "--memory", "550MiB")

    def has_surveyed_import():
        server.get("/small/")  # A survey follows a request.
        frames = request(server.admin_port, "GET", "/_history").json()["frames"]
        return frames and frames[-1]["other_bytes"] > 300 << 20

    project.write("hold", "")
    project.write("large.py", app.format(mebibytes=300))
    update = begin(project, "deploy", "hotdesk.yaml")
    server.wait_for_log("large stops, and its requests wait")
    wait_for(has_surveyed_import)
    (project.path / "hold").unlink()
    _, errors = update.communicate(timeout=PATIENCE_S)
    assert update.returncode == 0, errors
    assert server.get("/large/").json() == 300
