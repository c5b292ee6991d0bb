"""Handing a GPU from one app to another. The driver is simulated."""

import http.client
import os
import signal

import pytest
from harness import is_alive, wait_for
from models import PARKABLE_LOAD_S, Machine, model
from simgpu import CONTEXT_MIB, SimulatedGpus

# A deployment is parked again, and a second replica is woken rather than loaded, only while the
# measured park and wake are quicker than the load. A busy machine can add seconds to each.
WAKEABLE_LOAD_S = 5


def slow_model(load_s=PARKABLE_LOAD_S, **settings):
    settings = {"num_gpus": 1, "min_replicas": 0, "max_replicas": 1, **settings}
    return model(500, load_s=load_s, **settings)


def two_apps(project, *flags, driver=None, **settings):
    gpus = SimulatedGpus([4096], **(driver or {}))
    apps = {"a": slow_model(**settings), "b": slow_model()}
    return gpus, Machine(project, apps, *flags, env=gpus.env)


@pytest.mark.parametrize(
    "driver",
    [{}, {"pid_offset": 100000}, {"list": "merged"}, {"mode": "exclusive"}],
    ids=["host", "container", "gvisor", "exclusive"],
)
def test_an_idle_app_is_parked_and_wakes_with_its_state(project, driver):
    gpus, machine = two_apps(project, driver=driver)
    before, other = machine.ask("a"), machine.ask("b")
    assert gpus.parked() == {before["pid"]}
    assert list(gpus.processes()) == [other["pid"]]
    assert "1 parked" in project.hotdesk("status").stdout

    assert machine.ask("a") == {**before, "calls": 2}
    assert gpus.parked() == {other["pid"]}
    assert gpus.counters()["out_of_memory"] == 0
    assert machine.server.stop() == 0


def test_no_replica_is_the_first_to_try_a_driver_that_only_seems_to_park(project):
    gpus, machine = two_apps(project, driver={"checkpoint": "lock-only"})
    machine.ask("a")
    machine.ask("b")
    assert (gpus.counters()["probes"], gpus.counters()["checkpoints"]) == (1, 0)
    assert machine.events("a/Model stops a replica on GPU 0")
    assert "CUDA error 801" in machine.server.status()["gpus"][0]["cannot_park_because"]
    machine.server.wait_for_log("replicas will be stopped, not parked, because a test process")


def test_a_gpu_with_unified_memory_is_used_and_nothing_is_parked(project):
    gpus, machine = two_apps(project, driver={"memory": "unified"})
    machine.ask("a")
    machine.ask("b")
    (gpu,) = machine.server.status()["gpus"]
    assert gpu["total_bytes"] == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert "would free none" in gpu["cannot_park_because"]
    assert gpus.counters()["probes"] == gpus.counters()["checkpoints"] == 0


def test_a_lock_that_times_out_is_tried_again_and_never_ends_parking(project):
    gpus, machine = two_apps(project)
    before = machine.ask("a")
    gpus.set(checkpoint="busy-once")
    machine.ask("b")
    assert (gpus.parked(), gpus.counters()["locks_timed_out"]) == ({before["pid"]}, 1)

    gpus.set(checkpoint="busy")
    assert machine.ask("a") == {**before, "calls": 2}
    assert machine.events("b/Model replica 2 could not be parked: it is still running kernels")
    gpus.set(checkpoint="ok")
    pid = machine.ask("b")["pid"]
    machine.ask("a")
    assert gpus.parked() == {pid}


@pytest.mark.parametrize("fault", ["unsupported", "restore-fails", "hangs"])
def test_when_parking_goes_wrong_the_replica_is_stopped_and_no_request_fails(project, fault):
    gpus, machine = two_apps(project)
    before = machine.ask("a")["pid"]
    gpus.set(checkpoint=fault)
    machine.ask("b")
    if fault == "hangs":  # Once is enough to wait for.
        gpus.set(checkpoint="ok")
    assert machine.ask("a")["pid"] != before
    assert not is_alive(before)


def test_a_process_that_the_driver_cannot_park_does_not_end_parking_for_others(project):
    gpus, machine = two_apps(project)
    machine.ask("a")
    gpus.set(checkpoint="unsupported")  # As it says of a process with managed memory.
    pid = machine.ask("b")["pid"]
    assert machine.events("a/Model replica 1 could not be parked")
    gpus.set(checkpoint="ok")
    machine.ask("a")
    assert gpus.parked() == {pid}


@pytest.mark.parametrize("fault", ["fails", "hangs"])
def test_a_park_outlasts_a_silent_driver(project, fault):
    gpus, machine = two_apps(project, drain_timeout_s=60)
    before = machine.ask("a")
    running = machine.hold("a", "long")
    waiting = machine.server.later("GET", "/b")
    machine.wait_for("a", 1, "draining")
    gpus.set(nvml=fault)
    machine.server.wait_for_log("no GPU gets a new replica until the driver answers again")
    machine.open("long")
    wait_for(lambda: gpus.parked() == {before["pid"]} and machine.replicas("a", "parked"))
    assert machine.replicas("b", "starting") == machine.replicas("b") == []

    gpus.set(nvml="ok")
    assert (running.result().status, waiting.result().status) == (200, 200)
    assert machine.ask("a") == {**before, "calls": 3}


def test_running_replicas_answer_while_the_driver_is_silent(project):
    with SimulatedGpus([4096]) as gpus:
        gpus.occupy(1000)
        machine = Machine(project, {"a": model(500, num_gpus=0.5, replicas=2)}, env=gpus.env)
        pids = {replica["pid"] for replica in machine.replicas("a")}
        with machine.load("a", clients=4) as load:
            gpus.set(nvml="fails")
            wait_for(lambda: machine.server.status()["gpus"][0]["fault"])
            count = len(load.replies)
            wait_for(lambda: len(load.replies) > count + 50)
        assert {replica["pid"] for replica in machine.replicas("a")} == pids
        assert machine.server.status()["gpus"][0]["foreign_bytes"] == 1000 << 20


def test_a_replica_is_stopped_when_the_host_has_no_room_for_its_gpu_memory(project):
    gpus, machine = two_apps(project, "--memory", "700MiB")
    before = machine.ask("a")["pid"]
    machine.ask("b")
    assert not is_alive(before)
    assert gpus.counters()["checkpoints"] == 0


def test_a_parked_replica_that_dies_is_started_again(project):
    _, machine = two_apps(project)
    before = machine.ask("a")["pid"]
    machine.ask("b")
    os.kill(before, signal.SIGKILL)
    machine.wait_for("a", 0, "parked")
    assert machine.ask("a")["calls"] == 1


def test_a_parked_replica_goes_after_the_delay_that_the_user_set(project):
    _, machine = two_apps(project, downscale_delay_s=4)
    pid = machine.ask("a")["pid"]
    machine.ask("b")
    wait_for(lambda: not is_alive(pid))


def test_a_running_request_is_never_cut_off_but_a_stream_has_a_limit(project):
    _, machine = two_apps(project, max_ongoing_requests=2, drain_timeout_s=0.1)
    running = machine.hold("a", "long")
    stream = http.client.HTTPResponse(
        connection := machine.server.connect(b"GET /a?stream=1 HTTP/1.1\r\nHost: a\r\n\r\n")
    )
    stream.begin()
    waiting = machine.server.later("GET", "/b")
    with connection, pytest.raises(http.client.IncompleteRead):
        stream.read()
    assert machine.deployment("b")["waits_because"] == "b/Model waits for a/Model to make way"
    machine.open("long")
    assert (running.result().status, waiting.result().status) == (200, 200)


def test_a_minimum_lends_its_seat_and_gets_it_back(project):
    gpus = SimulatedGpus([4096])
    apps = {
        "lender": slow_model(WAKEABLE_LOAD_S, num_gpus=0.5, min_replicas=2, max_replicas=2),
        "borrower": slow_model(num_gpus=0.5),
    }
    machine = Machine(project, apps, env=gpus.env)
    pids = {replica["pid"] for replica in machine.replicas("lender")}
    machine.ask("borrower")
    assert machine.events("lender/Model parks a replica on GPU 0: it lends the room to borrower")
    machine.wait_for("lender", 2)
    assert set(gpus.processes()) == pids


def test_two_busy_apps_take_turns_on_one_seat(project):
    gpus = SimulatedGpus([4096])
    machine = Machine(project, {name: slow_model(WAKEABLE_LOAD_S) for name in "ab"}, env=gpus.env)
    with machine.load("a", clients=2) as a, machine.load("b", clients=2) as b:
        wait_for(lambda: gpus.counters()["restores"] >= 3)
        # A turn is more than one request, though clients that are slow to send can cut one short.
        wait_for(lambda: min(len(a.replies), len(b.replies)) > 2 * gpus.counters()["checkpoints"])
    assert len(a.pids()) == len(b.pids()) == 1


def test_memory_that_the_driver_lists_under_no_process_during_a_swap_costs_no_request(project):
    gpus = SimulatedGpus([16384], list="running", reserved=500)
    settings = {"num_gpus": 1, "min_replicas": 0, "max_replicas": 1, "load_s": 4}
    apps = {name: model(12000, **settings) for name in "ab"}
    machine = Machine(project, apps, "--memory", "64GB", env=gpus.env, max_wait=0.1)
    pid = machine.ask("a")["pid"]
    machine.ask("b")
    assert machine.ask("a")["pid"] == pid
    assert not machine.events("other programs")


def test_a_busy_app_takes_an_idle_apps_seats_and_then_shares_them_fairly(project):
    gpus = SimulatedGpus([4096, 4096])
    app = model(500, num_gpus=0.5, min_replicas=0, max_replicas=10, target_ongoing_requests=1)
    machine = Machine(project, {"a": app, "b": app}, env=gpus.env)
    with machine.load("a", clients=8):
        machine.wait_for("a", 4)
    with machine.load("b", clients=8):
        machine.wait_for("b", 4)
        with machine.load("a", clients=8):
            wait_for(lambda: len(machine.replicas("a")) == len(machine.replicas("b")) == 2)


def test_with_no_figure_by_pid_sizes_stay_right_through_many_swaps(project):
    gpus = SimulatedGpus([4096], list="merged")
    sizes = {"a": 400, "b": 900, "c": 1500}
    settings = {"num_gpus": 0.5, "min_replicas": 0, "max_replicas": 1, "load_s": WAKEABLE_LOAD_S}
    apps = {name: model(size, **settings) for name, size in sizes.items()}
    machine = Machine(project, apps, env=gpus.env)
    with machine.load("a", 2) as a, machine.load("b", 2) as b, machine.load("c", 2) as c:
        wait_for(lambda: gpus.counters()["restores"] >= 8)
    assert len(a.pids()) == len(b.pids()) == len(c.pids()) == 1
    for name, size in sizes.items():
        assert machine.deployment(name)["gpu_bytes"] == (size + CONTEXT_MIB) << 20
    assert machine.server.status()["gpus"][0]["foreign_bytes"] == 0
    assert gpus.counters()["out_of_memory"] == 0


@pytest.mark.parametrize("listing", ["ok", "merged"])
def test_a_replica_that_is_stopped_as_it_drains_to_park_finishes_its_request(project, listing):
    with SimulatedGpus([4096, 4096], list=listing) as gpus:
        other_program = gpus.occupy(4000, device=1)
        machine = Machine(project, {"a": slow_model(), "b": slow_model()}, env=gpus.env)
        pid = machine.ask("a")["pid"]
        running = machine.hold("a", "long")
        waiting = machine.server.later("GET", "/b")
        wait_for(lambda: machine.events("a/Model parks a replica"))
        other_program.kill()
        assert waiting.result().status == 200
        assert machine.ask("a")["pid"] != pid
        assert machine.events("a/Model stops a replica")

        machine.open("long")
        assert running.result().json()["pid"] == pid
        wait_for(lambda: not is_alive(pid) and len(machine.deployment("a")["replicas"]) == 1)
        assert machine.deployment("a")["gpu_bytes"] == (500 + CONTEXT_MIB) << 20


@pytest.mark.parametrize("listing", ["ok", "merged"])
def test_a_replica_that_is_stopped_in_its_checkpoint_passes_its_seat_on(project, listing):
    gpus, machine = two_apps(project, driver={"list": listing})
    pid = machine.ask("a")["pid"]
    gpus.set(checkpoint="hangs")
    waiting = machine.server.later("GET", "/b")
    wait_for(lambda: gpus.counters()["checkpoints"])
    assert project.hotdesk("stop", "a").returncode == 0
    assert waiting.result().status == 200 and not is_alive(pid)
    assert not machine.events("could not be parked")
    wait_for(lambda: machine.deployment("b")["gpu_bytes"] == (500 + CONTEXT_MIB) << 20)
    assert machine.server.status()["gpus"][0]["foreign_bytes"] == 0


def test_control_messages_that_do_not_suit_the_state_are_ignored(project):
    anytime = "hello awake quiesced diverged configured imported batched metric blocked finishing"
    only_while_up = "replace_me fatal_cuda_error out_of_gpu_memory checking checked"
    os.mkfifo(project.path / "ops")
    apps = {"a": slow_model(), "b": model(500, num_gpus=1, min_replicas=0)}
    apps["a"]["args"]["fifo"] = "ops"
    gpus = SimulatedGpus([4096])
    machine = Machine(project, apps, env=gpus.env)

    def send(ops):
        (project.path / "ops").write_text(ops)
        wait_for((project.path / "sent").exists)
        (project.path / "sent").unlink()

    pid = machine.ask("a")["pid"]
    send(anytime)
    machine.ask("b")
    assert gpus.parked() == {pid}
    send(f"{anytime} {only_while_up}")
    assert machine.ask("a")["pid"] == pid

    held = machine.hold("a", "gate")
    send("replace_me")
    machine.wait_for("a", 1, "draining")
    send(f"{anytime} {only_while_up}")
    machine.open("gate")
    assert held.result().json()["pid"] == pid
    wait_for(lambda: not is_alive(pid))
    assert len(machine.events("and is draining")) == 1
    assert machine.server.stop() == 0
