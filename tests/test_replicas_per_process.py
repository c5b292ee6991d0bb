"""Several replicas as threads of one process. The GPU driver is simulated."""

import json
import os
import signal
from collections import Counter
from pathlib import Path

import pytest
from harness import head, wait_for
from models import PARKABLE_LOAD_S, Machine, model
from puppet import TARGET
from simgpu import CONTEXT_MIB, TOY_GPU, SimulatedGpus

APPS = str(Path(__file__).with_name("apps"))
MODEL = "consumers_app:build", "--app-dir", APPS

# As much of each as hotdesk uses. Their current stream is per thread, as in the real ones.
TORCH_CUDA = """
    import threading
    _initialized, _thread = True, threading.local()
    ExternalStream = int
    def set_stream(stream): _thread.stream = stream
    def current_stream(): return getattr(_thread, "stream", 0)
    def device_count(): return 1
    def max_memory_reserved(device): return 0
"""
CUPY = """
    import threading
    _thread = threading.local()
    def current_stream(): return getattr(_thread, "stream", 0)
    class cuda:
        class ExternalStream(int):
            def use(self): _thread.stream = int(self)
"""


def grouped(replicas, each):
    return "--replicas", str(replicas), "--replicas-per-process", str(each)


@pytest.fixture
def serve_puppets(project):
    """The puppet's module-level app has no state, so a function may hand it to every replica."""
    project.write("factory.py", "import puppet_app\ndef make(): return puppet_app.app")
    return lambda *flags: project.serve("factory:make", *flags, env={"PYTHONPATH": APPS})


def occupy(server, puppet, path, count):
    """Starts this many requests, which last until their gates open. Returns futures by rank."""
    replies = {}
    for name in (f"{path}{number}" for number in range(count)):
        reply = server.later("GET", f"/{path}?name={name}")
        replies[puppet.wait_for(f"started {name}")] = reply
    return replies


def release(puppet, path, replies):
    puppet.open(*(f"{path}{number}" for number in range(len(replies))))
    return {rank: reply.result().json() for rank, reply in replies.items()}


@pytest.mark.parametrize(
    ("replicas", "each", "sizes"), [(10, 5, [5, 5]), (10, 4, [3, 3, 4]), (2, 8, [2])]
)
def test_a_fixed_count_is_kept_and_status_shows_every_replica(
    project, serve_puppets, puppet, replicas, each, sizes
):
    server = serve_puppets(*grouped(replicas, each))
    assert sorted(Counter(server.replica_pids()).values()) == sizes
    assert len({each["number"] for each in server.deployment()["replicas"]}) == replicas
    assert f"{replicas} awake" in project.hotdesk("status").stdout
    assert len(puppet.pids("startup")) == replicas

    os.kill(lost := server.replica_pids()[-1], signal.SIGKILL)
    wait_for(lambda: lost not in (pids := server.replica_pids()) and len(pids) == replicas)
    assert sorted(Counter(server.replica_pids()).values()) == sizes


def test_a_range_is_narrowed_to_whole_processes(project):
    app = model(min_replicas=1, max_replicas=10, replicas_per_process=4)
    machine = Machine(project, {"a": app})
    assert len(machine.replicas("a")) == 4
    assert "4 to 8 (4 a process)" in project.hotdesk("check", "hotdesk.yaml").stdout
    with machine.load("a", clients=24, work_s=0.2):
        machine.wait_for("a", 8)


def test_each_has_its_own_instance_loop_and_context_and_none_holds_up_another(project, puppet):
    server = project.serve(*MODEL, *grouped(3, 3), "--max-ongoing-requests", "1")
    assert puppet.pids("constructed") == [0, 1, 2]
    assert all(f"_Model {rank + 1} -- rank {rank}\n" in server.log() for rank in range(3))

    replies = occupy(server, puppet, "block", 3)
    assert [each["running"] for each in server.deployment()["replicas"]] == [1, 1, 1]
    answers = release(puppet, "block", replies)
    assert len({answer["loop"] for answer in answers.values()}) == 3
    for rank, answer in answers.items():
        assert (answer["self"], answer["here"]) == (rank, [rank])
        assert answer["elsewhere"] == [[rank]] * 3

    replies = occupy(server, puppet, "wrapped", 3)
    fourth = server.later("GET", "/stream")
    server.wait_for_counts(running=3, waiting=1)
    assert release(puppet, "wrapped", replies) == {rank: [rank, rank] for rank in range(3)}
    assert len(fourth.result().body) == 64 << 16

    assert server.stop() == 0
    assert sorted(puppet.pids("deleted")) == [0, 1, 2]


def test_a_sibling_of_a_blocked_replica_cancels_streams_and_takes_large_bodies(
    serve_puppets, puppet
):
    server = serve_puppets(*grouped(2, 2))
    blocked, _ = puppet.hold(server, "first", "block")

    with server.connect(head("/listen?name=left")):
        puppet.wait_for("started left")
    puppet.wait_for("heard http.disconnect")
    assert len(server.get("/flood?name=flood&pieces=64").body) == 64 << 16
    body = os.urandom(20 << 20)
    assert server.post("/echo", body).body == body

    puppet.open("first")
    assert blocked.result().status == 200


def test_none_shuts_down_until_all_have_drained(serve_puppets, puppet):
    server = serve_puppets(*grouped(2, 2))
    first, second = (puppet.hold(server, name, "block")[0] for name in ("first", "second"))
    os.kill(server.replica_pids()[0], signal.SIGTERM)
    puppet.open("first")
    assert first.result().status == 200
    wait_for(lambda: len(puppet.pids("startup")) == 4)
    assert not puppet.pids("shutdown")
    puppet.open("second")
    assert second.result().status == 200
    puppet.wait_for("shutdown", times=2)


def test_when_the_process_dies_each_replicas_request_is_repeated_or_refused(serve_puppets, puppet):
    server = serve_puppets(*grouped(3, 3))
    post, pid = puppet.hold(server, "post", "block", method="POST")
    gets = [puppet.hold(server, name, "block")[0] for name in ("one", "two")]
    os.kill(pid, signal.SIGKILL)
    assert post.result().status == 502
    puppet.open("one", "two")
    assert all(reply.result().json() != pid for reply in gets)


def test_one_unhealthy_replica_has_its_process_replaced(project):
    server = project.serve(*MODEL, *grouped(2, 2))
    sick = server.replica_pids()[0]
    project.write(f"sick-1-{sick}", "")
    server.wait_for_log("replica 2 failed its health check")
    wait_for(lambda: len(set(server.replica_pids()) - {sick}) == 1)


def test_a_later_constructor_that_raises_fails_the_start(project):
    project.write("broken-1", "")
    assert "the weights are missing" in project.refuse(*MODEL, *grouped(2, 2))


def test_handlers_run_side_by_side(project):
    project.write(
        "handler.py",
        """
        import os, threading
        both = threading.Barrier(2, timeout=60)

        class EndpointHandler:
            def __init__(self, path): pass
            def __call__(self, data):
                both.wait()
                return [os.getpid(), id(self)]
        """,
    )
    server = project.serve(".", *grouped(2, 2))
    replies = [server.later("POST", "/", {"inputs": 1}) for _ in range(2)]
    pids, instances = zip(*(reply.result().json() for reply in replies), strict=True)
    assert (len(set(pids)), len(set(instances))) == (1, 2)


def test_seeded_torch_models_are_equal_and_keep_the_imports_grad_mode(project):
    project.write(
        "handler.py",
        """
        import threading, torch
        torch.set_grad_enabled(False)
        both = threading.Barrier(2, timeout=60)

        class EndpointHandler:
            def __init__(self, path):
                torch.manual_seed(0)
                self.output = torch.nn.Linear(256, 256)(torch.ones(256))
            def __call__(self, data):
                both.wait()
                return [self.output.requires_grad, self.output.tolist()]
        """,
    )
    server = project.serve(".", *grouped(2, 2))
    replies = [server.later("POST", "/", {"inputs": 1}) for _ in range(2)]
    first, second = (reply.result().json() for reply in replies)
    assert first == second
    assert first[0] is False


def test_what_cannot_share_a_process_is_refused(project):
    assert "Name a function that makes the app" in project.refuse(*TARGET, *grouped(2, 2))
    stateful = "consumers_app:stateful", "--app-dir", APPS
    assert "replaces app.state.model" in project.refuse(*stateful, *grouped(2, 2))

    app = {**model(replicas=4, replicas_per_process=4, num_gpus=0.5), "app_dir": APPS}
    project.write("hotdesk.yaml", json.dumps({"apps": [app]}))
    assert "more than one GPU" in project.hotdesk("check", ".").stderr


def test_they_share_a_context_and_each_has_a_stream_on_all_of_its_threads(project, puppet):
    gpus = SimulatedGpus([4096])
    project.write("toy/toy_gpu.py", TOY_GPU)
    project.write("toy/torch/__init__.py", "")
    project.write("toy/torch/cuda.py", TORCH_CUDA)
    project.write("toy/cupy.py", CUPY)
    app = {"target": MODEL[0], "app_dir": APPS, "args": {"gpu": True}, "num_gpus": 0.25}
    project.write("hotdesk.yaml", json.dumps({"apps": [app]}))
    env = {**gpus.env, "PYTHONPATH": str(project.path / "toy")}
    server = project.serve(".", *grouped(3, 3), env=env)
    assert list(gpus.processes().values()) == [CONTEXT_MIB + 3 * 100]

    answers = release(puppet, "block", occupy(server, puppet, "block", 3))
    plain = release(puppet, "plain", occupy(server, puppet, "plain", 3))
    assert len({answer["here"][1] for answer in answers.values()} - {0}) == 3
    for rank, answer in answers.items():
        _, torchs, cupys = here = answer["here"]
        assert torchs == cupys
        assert answer["elsewhere"] == [here] * 3
        assert plain[rank] == [rank, *here]


def test_the_process_is_parked_once_all_have_finished_and_wakes_whole(project):
    gpus = SimulatedGpus([4096])
    scaling = {"min_replicas": 0, "max_replicas": 2, "replicas_per_process": 2}
    apps = {
        "a": model(500, load_s=PARKABLE_LOAD_S / 2, num_gpus=0.5, **scaling),
        "b": model(500, num_gpus=1, min_replicas=0),
    }
    machine = Machine(project, apps, env=gpus.env, max_wait=0)
    first, second = machine.hold("a", "first"), machine.hold("a", "second")
    wait_for(lambda: machine.deployment("a")["gpu_bytes"])  # Until then it would be stopped.
    other = machine.server.later("GET", "/b")
    machine.wait_for("a", 2, "draining")
    machine.open("first")
    pid = first.result().json()["pid"]
    assert not gpus.parked()
    machine.open("second")
    assert (second.result().status, other.result().status) == (200, 200)
    assert gpus.parked() == {pid}
    assert len(machine.replicas("a", "parked")) == 2

    again = machine.hold("a", "third"), machine.hold("a", "fourth")
    machine.open("third")
    machine.open("fourth")
    assert [reply.result().json()["pid"] for reply in again] == [pid, pid]


def test_a_fatal_cuda_error_has_the_process_replaced(project):
    gpus = SimulatedGpus([4096])
    app = model(100, num_gpus=0.5, replicas=2, replicas_per_process=2)
    machine = Machine(project, {"a": app}, env=gpus.env)
    held = machine.hold("a", "first")
    assert machine.server.get("/a?cuda_error=1").status == 500
    machine.server.wait_for_log("can no longer be used")
    machine.open("first")
    assert machine.ask("a")["pid"] != held.result().json()["pid"]


def test_max_requests_counts_the_whole_process(serve_puppets):
    server = serve_puppets(*grouped(2, 2), "--max-requests", "3")
    assert list(Counter(server.get("/pid").json() for _ in range(12)).values()) == [6, 6]


def test_a_hung_replica_has_its_process_replaced(serve_puppets, puppet):
    server = serve_puppets(*grouped(2, 2), "--hang-timeout", "0.5")
    hung, pid = puppet.hold(server, "never", "block")
    assert hung.result().status == 504
    wait_for(lambda: server.get("/pid").json() != pid)
