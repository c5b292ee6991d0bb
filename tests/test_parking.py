"""Handing a GPU from one app to another. The driver is simulated."""

import http.client
import os
import signal

import pytest
from harness import is_alive, wait_for
from models import PARKABLE_LOAD_S, Machine, model
from simgpu import SimulatedGpus


def slow_model(**settings):
    settings = {"num_gpus": 1, "min_replicas": 0, "max_replicas": 1, **settings}
    return model(500, load_s=PARKABLE_LOAD_S, **settings)


def two_apps(project, *flags, driver=None, **settings):
    gpus = SimulatedGpus([4096], **(driver or {}))
    apps = {"a": slow_model(**settings), "b": slow_model()}
    return gpus, Machine(project, apps, *flags, env=gpus.env)


@pytest.mark.parametrize("driver", [{}, {"pid_offset": 100000}], ids=["host", "container"])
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


@pytest.mark.parametrize("fault", ["unsupported", "restore-fails", "hangs"])
def test_when_parking_goes_wrong_the_replica_is_stopped_and_no_request_fails(project, fault):
    gpus, machine = two_apps(project, driver={"checkpoint": fault})
    before = machine.ask("a")["pid"]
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


def test_a_spell_with_no_figures_from_the_driver_does_not_end_parking(project):
    gpus, machine = two_apps(project)
    machine.ask("a")
    wait_for(lambda: machine.deployment("a")["gpu_bytes"])
    gpus.set(nvml="fails")
    reply = machine.server.later("GET", "/b")
    machine.server.wait_for_log("a/Model replica 1 could not be parked")
    gpus.set(nvml="ok")
    assert reply.result().status == 200

    pid = machine.ask("a")["pid"]
    machine.ask("b")
    assert pid in gpus.parked()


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
        "lender": slow_model(num_gpus=0.5, min_replicas=2, max_replicas=2),
        "borrower": slow_model(num_gpus=0.5),
    }
    machine = Machine(project, apps, env=gpus.env)
    pids = {replica["pid"] for replica in machine.replicas("lender")}
    machine.ask("borrower")
    assert machine.events("lender/Model parks a replica on GPU 0: it lends the room to borrower")
    machine.wait_for("lender", 2)
    assert set(gpus.processes()) == pids


def test_two_busy_apps_take_turns_on_one_seat(project):
    gpus, machine = two_apps(project)
    with machine.load("a", clients=2) as a, machine.load("b", clients=2) as b:
        wait_for(lambda: gpus.counters()["restores"] >= 3)
    assert len(a.pids()) == len(b.pids()) == 1
    swaps = gpus.counters()["checkpoints"]
    assert min(len(a.replies), len(b.replies)) > 2 * swaps  # A turn is more than one request.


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
