"""Replica counts follow the queue."""

import os
import signal
from pathlib import Path

import pytest
from harness import head, is_alive, wait_for
from models import Load, Machine, model
from updating import AWAITS_FILE, write_app, write_config


def test_no_replica_before_the_first_request_and_none_after_the_delay(project):
    app = model(min_replicas=0, max_replicas=2, downscale_delay_s=0.3)
    machine = Machine(project, {"a": app})
    assert machine.deployment("a")["replicas"] == []

    pid = machine.ask("a")["pid"]
    wait_for(lambda: machine.deployment("a")["replicas"] == [])
    assert not is_alive(pid)
    assert machine.ask("a")["pid"] != pid
    assert machine.events("a/Model starts a replica: it has 1 request waiting and no replica")


def test_requests_are_held_while_the_first_replica_loads(project):
    write_app(project, 1, module="a", constructor=AWAITS_FILE)
    write_config(project, a={"autoscaling_config": {"min_replicas": 0, "max_replicas": 1}})
    server = project.serve("serve.yaml")
    replies = [server.later("GET", "/a") for _ in range(20)]
    server.wait_for_counts(waiting=20)
    wait_for(lambda: server.deployment()["waits_because"])
    project.write("go", "")
    assert [reply.result().status for reply in replies] == [200] * 20


def test_with_no_minimum_a_request_tries_again_after_failed_starts(project):
    machine = Machine(project, {"a": model(min_replicas=0, max_replicas=1)})
    fault = project.write("no-weights", "")
    for _ in range(2):
        reply = machine.server.get("/a")
        assert (reply.status, "fail to start" in reply.text) == (503, True)

    fault.unlink()
    wait_for(lambda: machine.server.get("/-/healthz").status == 200)
    assert machine.ask("a")["calls"] == 1


@pytest.mark.parametrize("then", ["waits", "stops"])
def test_a_template_that_does_not_fork_is_replaced(project, then):
    machine = Machine(project, {"a": model(min_replicas=0, max_replicas=1, downscale_delay_s=0.3)})
    machine.ask("a")
    wait_for(lambda: machine.deployment("a")["replicas"] == [])
    for pid in project.pids():
        if Path(f"/proc/{pid}/cmdline").read_bytes().endswith(b"\0worker\0"):
            os.kill(pid, signal.SIGSTOP)
    if then == "waits":
        assert machine.ask("a")["calls"] == 1
    else:
        with machine.server.connect(head("/a")):
            machine.wait_for("a", 1, "starting")
        assert machine.server.stop() == 0
    machine.server.wait_for_text("has not forked within 10 s")


def test_it_grows_on_the_queue_alone_and_falls_back_with_no_reversal(project):
    app = model(min_replicas=1, max_replicas=4, target_ongoing_requests=1, downscale_delay_s=1)
    machine = Machine(project, {"a": app})
    # Clients that keep sending could pause for the whole downscale delay on a busy machine.
    replies = [machine.server.later("GET", "/a?gate=gate") for _ in range(8)]
    machine.server.wait_for_counts(running=4, waiting=4)
    wait_for(lambda: "the most it may have" in (machine.deployment("a")["waits_because"] or ""))
    machine.open("gate")
    assert len({reply.result().json()["pid"] for reply in replies}) == 4
    wait_for(lambda: len(machine.deployment("a")["replicas"]) == 1)
    verbs = [event.split()[1] for event in machine.events(" a replica: ")]
    assert verbs == ["starts"] * 4 + ["stops"] * 3


def test_a_short_request_does_not_wait_for_a_long_one(project):
    app = model(min_replicas=1, max_replicas=2, target_ongoing_requests=1)
    machine = Machine(project, {"a": app})
    long = machine.hold("a", "long")
    short = machine.ask("a")
    machine.open("long")
    assert long.result().json()["pid"] != short["pid"]


def test_a_start_that_would_not_pay_waits_and_says_so(project):
    app = model(load_s=2, min_replicas=1, max_replicas=2, target_ongoing_requests=1)
    machine = Machine(project, {"a": app})
    start_s = machine.deployment("a")["start_s"]
    first = machine.hold("a", "first")
    second = machine.server.later("GET", "/a")
    said = machine.server.wait_for_log(r"stays at 1 replica: another would take (\S+) s to start")
    machine.open("first")
    assert start_s >= 2 and float(said[1]) == pytest.approx(start_s, abs=0.06)
    assert first.result().json()["pid"] == second.result().json()["pid"]


def test_cores_cap_growth_but_never_a_fixed_count(project):
    grows = model(min_replicas=1, max_replicas=8, num_cpus=1, target_ongoing_requests=1)
    machine = Machine(project, {"a": grows, "b": model(replicas=3, num_cpus=2)}, "--cpus", "2")
    assert len(machine.replicas("b")) == 3
    with machine.load("a", clients=8):
        machine.server.wait_for_log("a/Model stays at 2 replicas: each asks for 1 of the 2 cores")
    assert len(machine.deployment("a")["replicas"]) == 2


def test_a_handler_that_may_grow_does_so_as_far_as_the_cores_allow(project):
    project.write(
        "endpoint/handler.py",
        """
        import os, time

        class EndpointHandler:
            def __init__(self, path):
                pass

            def __call__(self, data):
                while not os.path.exists(data["inputs"]):
                    time.sleep(0.005)
                return {"pid": os.getpid()}
        """,
    )
    server = project.serve("endpoint", "--cpus", "3", "--max-replicas", "8")
    assert len(server.deployment()["replicas"]) == 1
    # No request ends yet, so a slow moment cannot read as a replica that adds no throughput.
    gate = project.path / "gate"
    replies = [server.later("POST", "/", {"inputs": str(gate)}) for _ in range(8)]
    server.wait_for_counts(running=3, waiting=5)
    server.wait_for_log("stays at 3 replicas: each asks for 1 of the 3 cores")
    gate.touch()
    assert len({reply.result().json()["pid"] for reply in replies}) == 3


def test_replicas_that_add_no_throughput_are_not_added_to(project):
    project.write(
        "endpoint/handler.py",
        """
        import fcntl, time

        class EndpointHandler:
            def __init__(self, path):
                pass

            def __call__(self, data):
                with open("device", "w") as device:
                    fcntl.flock(device, fcntl.LOCK_EX)
                    time.sleep(0.01)
        """,
    )
    server = project.serve("endpoint", "--cpus", "64", "--max-replicas", "64")
    with Load(lambda: server.post("/", {"inputs": ""}), 48):
        server.wait_for_log(r"stays at \d+ replicas: they answer [\d.]+ requests a second, where")
        assert len(server.deployment()["replicas"]) <= 16
