"""`hotdesk explain`: each finding, for a deployment that has the ailment and one that has not.

The GPUs are simulated.
"""

import contextlib
import json
import re
import subprocess
import time

import pytest
from harness import HOTDESK, ROOT, Project, head, read_to_end, request, wait_for
from models import Load, Machine, model
from simgpu import SimulatedGpus
from websockets.sync import client

pytestmark = pytest.mark.xdist_group("explain")


def patient(mebibytes=0, **settings):
    return {"target": "patient_app:build", "args": {"mebibytes": mebibytes}, **settings}


def explain(machine, window_s=30):
    return request(machine.server.admin_port, "GET", f"/explain?window={window_s}").json()


def findings(explanation, app):
    return {each["code"]: each for each in explanation["findings"] if each["app"] == app}


def figures(explanation, app):
    return next(each for each in explanation["deployments"] if each["app"] == app)


def explain_once(machine, condition):
    def look():
        time.sleep(0.2)
        explanation = explain(machine)
        return condition(explanation) and explanation

    return wait_for(look)


def load(machine, app, clients, query):
    return Load(lambda: machine.server.get(f"/{app}?{query}"), clients)


# Each app's settings, its clients, and what they ask of it.
WARD = {
    "on_cpu": (patient(num_gpus=1), 2, "block=0.05"),
    "python": (patient(100, num_gpus=1), 4, "cpu=0.045&gpu=0.005"),
    "kernels": (patient(100, num_gpus=1), 4, "gpu=0.2"),
    "light": (patient(100, num_gpus=1), 2, "gpu=0.01&await=0.2"),
    "serial": (patient(replicas=2), 1, "block=0.05"),
    "queued": (patient(replicas=2), 6, "block=0.05"),
    "batched": (patient(), 12, "batch=0.1"),
    "leaky": (patient(), 2, "leak=200&await=0.05"),
    "cache": (patient(), 2, "leak=3&await=0.05"),
    "blocks": (patient(), 4, "await=0.1&block=0.1"),
    "threads": (patient(), 4, "await=0.1&thread=0.1"),
    "idle": (patient(), 0, ""),
    "streams": (patient(), 0, ""),
    "unforked": ({"target": "unforkable:app", "replicas": 2, "share_weights": True}, 0, ""),
}

# A finding, an app that must have it, and those that must not.
CASES = [
    ("gpu-unused", "on_cpu", "python kernels light serial"),
    ("host-bound", "python", "on_cpu kernels light"),
    ("client-bound", "serial", "queued kernels light"),
    ("gpu-saturated", "kernels", "on_cpu python light"),
    ("unbatched", "queued", "batched serial threads"),
    ("at-max-replicas", "queued", "serial threads kernels"),
    ("leaking", "leaky", "cache serial"),
    ("loop-blocked", "blocks", "threads queued batched"),
    ("not-shared", "unforked", "serial"),
]

UNFORKABLE = """
import threading
threading.Thread(target=threading.Event().wait, name="uploader", daemon=True).start()
async def app(scope, receive, send): ...
"""

SOCKET = """
async def app(scope, receive, send):
    if scope["type"] == "websocket":
        await receive()
        await send({"type": "websocket.accept"})
        await receive()
"""


def has_seen_enough(explanation):
    return all(
        code in findings(explanation, ailing)
        and all(figures(explanation, app)["requests"] >= 5 for app in healthy.split())
        for code, ailing, healthy in CASES
    )


@pytest.fixture(scope="module")
def ward(tmp_path_factory):
    """The machine, and its explanation from when every patient was under its load."""
    gpus = SimulatedGpus([4096] * 4)
    with Project(tmp_path_factory.mktemp("ward")) as project:
        project.write("toy/unforkable.py", UNFORKABLE)
        apps = {name: app for name, (app, _, _) in WARD.items()}
        machine = Machine(project, apps, "--no-access-log", env=gpus.env)
        with contextlib.ExitStack() as loads:
            for name, (_, clients, query) in WARD.items():
                if clients:
                    loads.enter_context(load(machine, name, clients, query))
            with contextlib.suppress(AssertionError):  # The tests say which finding never came.
                explain_once(machine, has_seen_enough)
            explanation = explain(machine)
        yield machine, explanation


@pytest.mark.parametrize(("code", "ailing", "healthy"), CASES, ids=[case[0] for case in CASES])
@pytest.mark.plain
def test_a_finding_is_made_only_where_it_is_true(ward, code, ailing, healthy):
    _, explanation = ward
    finding = findings(explanation, ailing)[code]
    assert list(finding) == ["code", "app", "deployment", "summary", "evidence", "advice"]
    assert re.search(r"\d", finding["evidence"])
    for app in healthy.split():
        assert figures(explanation, app)["requests"] >= 5
        assert code not in findings(explanation, app), app


@pytest.mark.plain
def test_findings_name_the_cause_and_the_worst_comes_first(ward):
    _, explanation = ward
    source = (ROOT / "tests/apps/patient_app.py").read_text()
    line = source[: source.index("The line that blocks")].count("\n") + 1
    blocked = findings(explanation, "blocks")["loop-blocked"]
    assert f"patient_app.py:{line} in __call__" in blocked["evidence"]
    assert "uploader" in findings(explanation, "unforked")["not-shared"]["evidence"]
    assert "holds no GPU memory" in findings(explanation, "on_cpu")["gpu-unused"]["evidence"]
    codes = [finding["code"] for finding in explanation["findings"]]
    assert codes[0] == "gpu-unused" and codes.index("gpu-saturated") < codes.index("not-shared")
    assert not findings(explanation, "idle")


@pytest.mark.plain
def test_time_is_split_between_the_queue_the_host_and_the_gpu(ward):
    _, explanation = ward
    python, kernels = (figures(explanation, app)["time_s"] for app in ("python", "kernels"))
    assert 0.04 < python["host_cpu"] < 0.1 and 0 < python["gpu"] < 0.01
    assert 0.1 < kernels["gpu"] < 0.3 and kernels["host_cpu"] < 0.03
    assert kernels["queue"] > 0.3

    threads = figures(explanation, "threads")
    assert threads["time_s"]["other"] > 0.15 and threads["time_s"]["gpu"] == 0
    assert 0.18 <= threads["latency_s"]["p50"] <= threads["latency_s"]["p99"]
    assert sum(threads["time_s"].values()) >= threads["latency_s"]["mean"] * 0.999
    assert threads["requests_per_s"] == pytest.approx(threads["requests"] / 30, rel=0.1)


@pytest.mark.plain
def test_a_slow_client_s_time_is_its_upload_and_its_reply(ward):
    machine, _ = ward
    assert figures(explain(machine), "idle")["time_s"] is None
    sent = head("/idle?reply=30e6", "Content-Length: 1", method="POST")
    with machine.server.connect(sent) as connection:
        time.sleep(0.4)
        connection.sendall(b"x")
        wait_for(lambda: machine.deployment("idle")["requests"])
        time.sleep(0.4)
        reply = connection.makefile("rb")
        while reply.readline().strip():
            pass
        assert len(reply.read(30_000_000)) == 30_000_000
    times = figures(explain(machine), "idle")["time_s"]
    assert times["upload"] > 0.2 and times["reply"] > 0.3


@pytest.mark.plain
def test_a_stream_s_wait_for_its_reader_is_its_reply(ward):
    machine, _ = ward
    with machine.server.connect(head("/streams?stream=30e6", "Connection: close")) as connection:
        assert connection.recv(1)
        time.sleep(1.5)
        assert machine.deployment("streams")["running"] == 1
        read_to_end(connection)
    seen = figures(explain(machine), "streams")
    assert seen["time_s"]["reply"] > 0.5
    assert seen["time_s"]["other"] < seen["latency_s"]["mean"] - 0.5


def test_a_websocket_s_life_is_no_latency(project):
    project.write("main.py", SOCKET)
    server = project.serve("main:app")
    began = time.monotonic()
    with client.connect(f"ws://127.0.0.1:{server.port}", proxy=None):
        handshake_s = time.monotonic() - began
        time.sleep(0.3)
    wait_for(lambda: server.deployment()["requests"])
    [seen] = request(server.admin_port, "GET", "/explain").json()["deployments"]
    assert 0 < seen["latency_s"]["mean"] <= handshake_s


@pytest.mark.plain
def test_the_command_prints_text_or_json_once_or_again_and_again(ward):
    project = ward[0].project
    text = project.hotdesk("explain", "--window", "300").stdout
    assert re.search(r"DEPLOYMENT +REQUESTS +P50 +P99 +UPLOAD +QUEUE +HOST CPU +GPU", text)
    assert re.search(r"\n1\. on_cpu/Patient: gpu-unused\n.*\n +Evidence: ", text)
    assert json.loads(project.hotdesk("explain", "--json").stdout)["window_s"] == 30

    command = [HOTDESK, "explain", "--json", "--watch"]
    with subprocess.Popen(command, env=project.env, stdout=subprocess.PIPE) as watcher:
        assert all("findings" in json.loads(watcher.stdout.readline()) for _ in range(2))
        watcher.stdout.close()


@pytest.mark.parametrize("window", ["", "0", "301", "nan", "5s", "9" * 40])
@pytest.mark.plain
def test_a_window_that_makes_no_sense_is_refused(ward, window):
    reply = request(ward[0].server.admin_port, "GET", f"/explain?a=b&window={window}")
    assert (reply.status, reply.text) == (400, "window takes a number of seconds from 1 to 300.")


def test_with_no_server_the_command_says_so(project):
    result = project.hotdesk("explain", "--watch")
    assert result.returncode == 1 and "you have no server running" in result.stderr


@pytest.mark.parametrize(
    ("settings", "why", "is_saturated"),
    [
        ({"pid_offset": 100000}, "not with whose kernels", True),
        ({"kernels": "device-only"}, "not with whose kernels", True),
        ({"kernels": "unsupported"}, "does not say how busy", False),
    ],
    ids=["container", "device-only", "wsl"],
)
def test_what_the_driver_does_not_say_is_unknown(project, settings, why, is_saturated):
    gpus = SimulatedGpus([4096], **settings)
    machine = Machine(project, {"a": patient(100, num_gpus=1)}, env=gpus.env)
    wanted = "gpu-saturated" if is_saturated else "at-max-replicas"
    with load(machine, "a", 4, "gpu=0.2"):
        explanation = explain_once(machine, lambda seen: wanted in findings(seen, "a"))
    assert figures(explanation, "a")["time_s"]["gpu"] is None
    assert why in figures(explanation, "a")["gpu_unknown_because"]
    assert not {"gpu-unused", "host-bound"} & set(findings(explanation, "a"))
    assert "The GPU time of a/Patient is unknown" in project.hotdesk("explain").stdout


def test_no_room(project):
    gpus = SimulatedGpus([4096])
    apps = {"fits": model(100, num_gpus=0.2), "short": model(100, num_gpus=0.5, replicas=2)}
    explanation = explain(Machine(project, apps, env=gpus.env))
    assert "GPU 0 is held by" in findings(explanation, "short")["no-room"]["evidence"]
    assert not findings(explanation, "fits")


@pytest.mark.plain
def test_memory_limited(project):
    apps = {"fits": model(), "short": model(host_mebibytes=150, replicas=4)}
    explanation = explain(Machine(project, apps, "--memory", "500MiB"))
    evidence = findings(explanation, "short")["memory-limited"]["evidence"]
    assert "budget of 500 MiB" in evidence and "of up to 4 replicas" in evidence
    assert not findings(explanation, "fits")


def test_swapping(project):
    gpus = SimulatedGpus([4096])
    turns = model(100, num_gpus=0.6, min_replicas=0, max_replicas=1)
    apps = {"a": turns, "b": turns, "stays": model(100, num_gpus=0.2, pinned=True)}
    machine = Machine(project, apps, env=gpus.env)
    for app in "a", "stays", "b", "a":
        machine.ask(app)
    assert not explain(machine)["findings"], "one turn each is no pattern"
    for app in "b", "stays", "a":
        machine.ask(app)
    explanation = explain(machine)
    assert "taking turns with b/Model" in findings(explanation, "a")["swapping"]["summary"]
    assert not findings(explanation, "stays")
