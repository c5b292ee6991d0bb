"""What a replica keeps when another app wants its room: its state, its streams and its work."""

import pytest
from harness import begin_reply, head, is_alive, wait_for
from models import Machine, model, write_machine
from simgpu import SimulatedGpus

FIXED = model(500, num_gpus=1)
SCALES = model(500, num_gpus=1, min_replicas=0, max_replicas=1)


def waits_because(machine, app, words):
    wait_for(lambda: words in (machine.deployment(app)["waits_because"] or ""))


def test_a_fixed_count_is_parked_and_waits_for_room_to_wake_in(project):
    with SimulatedGpus([4096]) as gpus:
        machine = Machine(project, {"a": FIXED, "b": SCALES}, env=gpus.env, max_wait=600)
        before = machine.ask("a")
        running = machine.hold("b", "gate")
        assert gpus.parked() == {before["pid"]}

        other_program = gpus.occupy(3290)
        gpus.set(reserved=100)  # So that what b frees is too little.
        waiting = machine.server.later("GET", "/a")
        machine.open("gate")
        # The planner sees the other program in time, or else the wake does.
        wait_for(
            lambda: (
                machine.events("could not be woken")
                or "other programs" in (machine.deployment("a")["waits_because"] or "")
            )
        )
        other_program.kill()
        assert running.result().status == 200
        assert waiting.result().json() == {**before, "calls": 2}


def test_with_no_parking_the_other_waits_and_says_what_would_let_it_in(project):
    gpus = SimulatedGpus([4096], checkpoint="unsupported")
    machine = Machine(project, {"a": FIXED, "b": FIXED}, env=gpus.env, max_wait=0.1)
    machine.server.wait_for_log("a/Model may hold state.*CUDA error 801.*evictable: true")
    before = machine.ask("a")
    waiting = machine.server.later("GET", "/b")
    wait_for(lambda: machine.deployment("b")["waiting"])
    assert "evictable: true" in project.hotdesk("status").stdout
    assert "evictable: true" in project.hotdesk("explain", "--json").stdout
    assert machine.ask("a") == {**before, "calls": 2}

    target = write_machine(project, {"a": {**FIXED, "evictable": True}, "b": FIXED}, max_wait=0.1)
    assert project.hotdesk("deploy", target).returncode == 0
    assert waiting.result().status == 200


@pytest.mark.parametrize("fault", ["busy", "lock-only"])
def test_a_fixed_count_goes_on_serving_after_a_failed_park(project, fault):
    gpus = SimulatedGpus([4096])
    machine = Machine(project, {"a": FIXED, "b": SCALES}, env=gpus.env)
    before = machine.ask("a")
    gpus.set(checkpoint=fault)
    waiting = machine.server.later("GET", "/b")
    wait_for(lambda: machine.events("It keeps its seat"))
    assert machine.ask("a") == {**before, "calls": 2}

    if fault == "busy":  # Nothing says that the next try would fail.
        gpus.set(checkpoint="ok")
        assert waiting.result().status == 200
        assert machine.ask("a") == {**before, "calls": 3}
    else:
        waits_because(machine, "b", "cannot be parked: the last try failed. Set `evictable: true`")


def test_an_endless_stream_is_not_cut_and_its_app_goes_on_serving(project):
    gpus = SimulatedGpus([4096], checkpoint="unsupported")
    apps = {"a": {**SCALES, "max_ongoing_requests": 2}, "b": SCALES}
    machine = Machine(project, apps, env=gpus.env, max_wait=0.1)
    pid = machine.ask("a")["pid"]
    with machine.server.connect(head("/a?stream=1")) as connection:
        stream = begin_reply(connection)
        waiting = machine.server.later("GET", "/b")
        waits_because(machine, "b", "Set its drain_timeout_s")
        assert machine.ask("a")["pid"] == pid
        assert machine.deployment("a")["running"] >= 1
        assert stream.readline() == b"tick\n"
        stream.close()
    assert waiting.result().status == 200


def test_work_after_a_reply_keeps_a_replica_but_a_heartbeat_does_not(project):
    gpus = SimulatedGpus([4096], checkpoint="unsupported")
    brief = {"min_replicas": 0, "max_replicas": 1, "downscale_delay_s": 0.1}
    jobs = "thread", "child", "kernels"
    apps = {job: model(**brief) for job in (*jobs, "heartbeat")}
    apps["kernels"] = model(100, num_gpus=1, **brief)
    machine = Machine(project, apps, env=gpus.env)
    beating = machine.ask("heartbeat", "heartbeat=1")["pid"]
    pids = {job: machine.ask(job, f"job={job}")["pid"] for job in jobs}
    for job in jobs:
        wait_for(lambda job=job: machine.events(f"{job}/Model reopens a replica"))
        assert machine.ask(job)["pid"] == pids[job]
    wait_for(lambda: not is_alive(beating))

    machine.open("job-may-end")
    wait_for(lambda: not any(map(is_alive, pids.values())))
    assert all((project.path / f"{job}-is-done").exists() for job in jobs)


@pytest.mark.parametrize("stops", [False, True])
def test_endless_work_is_parked_for_another_app_and_woken_to_go_on(project, stops):
    gpus = SimulatedGpus([4096])
    machine = Machine(project, {"a": SCALES, "b": SCALES}, env=gpus.env, max_wait=0.1)
    pid = machine.ask("a", "job=kernels")["pid"]
    running = machine.hold("b", "gate")
    assert gpus.parked() == {pid}
    if stops:
        machine.server.process.terminate()
    machine.open("job-may-end")
    machine.open("gate")
    assert running.result().status == 200
    wait_for((project.path / "kernels-is-done").exists)
    machine.server.wait_for_log("it was parked while it was at work")
