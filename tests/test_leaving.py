"""A replica that leaves is told so, and finishes the work that it has accepted."""

import gzip
import os
import signal
from pathlib import Path

import pytest
from harness import PATIENCE_S, begin_reply, head, is_alive, wait_for
from models import PARKABLE_LOAD_S, Machine, model
from simgpu import SimulatedGpus
from updating import deploy
from websockets.exceptions import ConnectionClosed
from websockets.sync import client

TARGET = "leaving_app:app", "--app-dir", str(Path(__file__).with_name("apps"))
KINDS = [
    *("background", "task", "task-queue", "thread", "thread-queue"),
    *("thread-pool", "process-pool", "multiprocessing-pool", "process"),
    *("handed-to-task", "handed-to-thread", "program"),
]


def journal(project):
    path = project.path / "journal"
    return path.read_text().splitlines() if path.exists() else []


def accept(server, kind):
    return server.post(f"/accept?kind={kind}").json()


def test_each_kind_of_work_holds_its_replica_past_the_drain_timeout(project):
    """One replica for each, so that none is saved by the wait for another."""
    server = project.serve(*TARGET, "--max-requests", "1", "--drain-timeout", "0")
    pids = {kind: accept(server, kind) for kind in KINDS}
    wait_for(lambda: server.log().count("is draining, and waits for") == len(KINDS))
    assert [kind for kind, pid in pids.items() if not is_alive(pid)] == []
    project.write("gate", "")
    wait_for(lambda: not any(map(is_alive, pids.values())))
    assert set(journal(project)) >= set(KINDS)
    assert "warning" not in server.log()


def test_a_stop_goes_in_order_and_is_not_held_by_what_only_waits(project):
    server = project.serve(*TARGET)
    for kind in "waiting", "files", "task":
        accept(server, kind)
    with (
        server.connect(head("/events")) as stream,
        client.connect(f"ws://127.0.0.1:{server.port}/socket", proxy=None) as socket,
    ):
        events = begin_reply(stream)
        server.process.terminate()
        with pytest.raises(ConnectionClosed, match="1012"):
            socket.recv(PATIENCE_S)
        while events.fp and stream.recv(4096):
            pass
    wait_for(lambda: sorted(journal(project)) == ["closed 1012", "told"])
    project.write("gate", "")
    assert server.process.wait(PATIENCE_S) == 0

    after = journal(project)[2:]
    assert (after[:2], after[-1]) == (["task", "shutdown"], "atexit")
    assert sorted(after[2:-1]) == ["last thread", "ticker cancelled"]
    assert (project.path / "plain.txt").read_text() == "buffered"
    assert gzip.decompress((project.path / "packed.gz").read_bytes()) == b"buffered"
    assert "in time" not in server.log() and "out of time" not in server.log()
    assert "does not wait for a task in tick_async" in server.log()


def test_an_update_tells_the_app_only_once_its_streams_have_ended(project):
    server = project.serve(*TARGET)
    with (
        server.connect(head("/tokens")) as stream,
        client.connect(f"ws://127.0.0.1:{server.port}/socket", proxy=None) as socket,
    ):
        events = begin_reply(stream)
        deploy(project, *TARGET, "--restart")
        project.write("gate", "")
        assert events.read().split() == [b"data:", b"first", b"data:", b"last"]
        socket.send("still here")
        assert socket.recv(PATIENCE_S) == "still here"
        assert "told" not in journal(project)
    wait_for(lambda: "atexit" in journal(project))
    assert journal(project).index("told") < journal(project).index("shutdown")


def test_a_stop_says_what_it_cuts(project):
    server = project.serve(*TARGET)
    accept(server, "background")
    deploy(project, *TARGET, "--restart", "--drain-timeout", "0")
    wait_for(lambda: "told" in journal(project))
    accept(server, "thread")
    server.process.terminate()
    server.wait_for_text("leaves without finishing a thread in work (leaving_app.py:")
    wait_for(lambda: journal(project)[-1] == "atexit")
    server.process.send_signal(signal.SIGINT)
    server.wait_for_text("is killed without finishing 1 request or background task")


def test_the_hang_timeout_ends_work_that_never_does(project):
    server = project.serve(*TARGET, "--hang-timeout", "1")
    pid = accept(server, "background")
    os.kill(pid, signal.SIGINT)
    wait_for(lambda: not is_alive(pid))
    server.wait_for_log(r"without finishing request \S+ in work_async")
    assert {"shutdown", "atexit"} <= set(journal(project))


def test_a_parked_replica_has_finished_its_work_and_runs_its_shutdown_code(project):
    project.write(
        "main.py",
        """
        import asyncio, os, time, toy_gpu
        from pathlib import Path
        from ray import serve

        @serve.deployment(ray_actor_options={"num_cpus": 0})
        class Model:
            def __init__(self):
                time.sleep(LOAD_S)
                toy_gpu.load_weights(500)

            async def __call__(self):
                self.task = asyncio.create_task(self.work())
                return {"pid": os.getpid()}

            async def work(self):
                while not Path("gate").exists():
                    await asyncio.sleep(0.05)
                toy_gpu.run_kernel(0)
                Path("worked").touch()

            def __del__(self):
                Path("shut-down").touch()

        app = Model.bind()
        """.replace("LOAD_S", str(PARKABLE_LOAD_S)),
    )
    gpus = SimulatedGpus([4096])
    ours = {"target": "main:app", "app_dir": str(project.path), "num_gpus": 1}
    other = model(500, num_gpus=1, min_replicas=0, max_replicas=1)
    machine = Machine(project, {"a": ours, "b": other}, env=gpus.env)
    pid = machine.ask("a")["pid"]
    waiting = machine.server.later("GET", "/b")
    machine.wait_for("a", 1, "draining")
    machine.open("gate")
    assert waiting.result().status == 200
    wait_for((project.path / "worked").exists)
    wait_for(lambda: machine.ask("b") and gpus.parked() == {pid})
    assert machine.server.stop() == 0
    assert (project.path / "shut-down").exists()


def test_a_replica_serves_past_max_requests_while_an_endless_stream_keeps_its_seat(project):
    apps = {"a": model(500, num_gpus=1, max_ongoing_requests=2, max_requests=2)}
    gpus = SimulatedGpus([4096])
    machine = Machine(project, apps, env=gpus.env)
    pid = machine.ask("a")["pid"]
    with machine.server.connect(head("/a?stream=1")) as connection:
        stream = begin_reply(connection)
        assert [machine.ask("a")["pid"] for _ in range(3)] == [pid] * 3
        stream.close()
    wait_for(lambda: machine.ask("a")["pid"] != pid)
