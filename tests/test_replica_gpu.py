"""What a replica itself does about its GPU and its thread pools."""

import signal

import pytest
from harness import wait_for
from simgpu import TOY_GPU, SimulatedGpus

SERVE = """
    import os, time, ray, toy_gpu
    from ray import serve

    @serve.deployment(ray_actor_options={"num_gpus": 0.5})
    class Model:
        def __init__(self):
            toy_gpu.load_weights(100)

        def __call__(self, request):
            asked = request.query_params
            if "cuda_error" in asked:
                toy_gpu.break_context()
                toy_gpu.run_kernel(0)
            if "quote" in asked:
                raise ValueError("another server said: CUDA error 700")
            return {
                "pid": os.getpid(),
                "ids": ray.get_gpu_ids(),
                "assigned": ray.get_runtime_context().get_assigned_resources()["GPU"],
                "cluster": ray.cluster_resources()["GPU"],
                "available": ray.available_resources()["GPU"],
            }

    app = Model.bind()
"""


@pytest.fixture
def gpus(project):
    project.write("toy_gpu.py", TOY_GPU)
    project.write("main.py", SERVE)
    with SimulatedGpus([4096] * 3) as machine:
        yield machine


def test_rays_resources_are_the_seat_and_the_gpus_that_the_server_may_use(project, gpus):
    server = project.serve("main:app", env={**gpus.env, "CUDA_VISIBLE_DEVICES": "1,2"})
    answer = server.get().json()
    assert [gpus.uuid(int(id_)) for id_ in answer["ids"]] == server.deployment()["replicas"][0][
        "gpus"
    ]
    assert (answer["assigned"], answer["cluster"], answer["available"]) == (0.5, 2, 1.5)


def test_only_a_cuda_error_that_the_driver_calls_fatal_costs_the_replica(project, gpus):
    server = project.serve("main:app", env=gpus.env)
    pid = server.get().json()["pid"]
    assert server.get("/?quote=1").status == 500
    assert server.get().json()["pid"] == pid
    assert server.get("/?cuda_error=1").status == 500
    assert server.get().json()["pid"] != pid


def test_nothing_is_claimed_after_a_fatal_cuda_error_however_late_it_is_reported(project, gpus):
    project.write(
        "main.py",
        """
        import asyncio, time, toy_gpu
        from pathlib import Path
        from ray import serve

        @serve.deployment(ray_actor_options={"num_gpus": 1}, max_ongoing_requests=1)
        class Model:
            def __init__(self):
                toy_gpu.load_weights(100)

            async def __call__(self, request):
                if "cuda_error" in request.query_params:
                    while not Path("gate").exists():
                        await asyncio.sleep(0.005)
                    loop = asyncio.get_running_loop()
                    loop.call_later(0.1, loop.call_later, 0.1, Path("loop-went-on").touch)
                    toy_gpu.break_context()
                toy_gpu.run_kernel(0)

        app = Model.bind()
        """,
    )
    server = project.serve("main:app", env=gpus.env)
    failing = server.later("POST", "/?cuda_error=1")
    server.wait_for_counts(running=1)
    waiting = server.later("POST", "/")
    server.wait_for_counts(waiting=1)
    server.process.send_signal(signal.SIGSTOP)
    try:
        project.write("gate", "")
        wait_for((project.path / "loop-went-on").exists)
    finally:
        server.process.send_signal(signal.SIGCONT)
    assert (failing.result().status, waiting.result().status) == (500, 200)


def test_a_peak_that_only_torch_saw_is_counted(project, gpus):
    project.write("torch/__init__.py", "")
    project.write(
        "torch/cuda.py",
        """
        _initialized, peak = True, 0
        device_count = lambda: 1
        max_memory_reserved = lambda device: peak
        """,
    )
    project.write(
        "handler.py",
        """
        import torch.cuda, toy_gpu

        class EndpointHandler:
            def __init__(self, path):
                toy_gpu.load_weights(100)

            def __call__(self, data):
                torch.cuda.peak = data["inputs"]
        """,
    )
    server = project.serve(".", env=gpus.env)
    assert server.post("/", {"inputs": 2 << 30}).status == 200
    wait_for(lambda: (server.deployment()["gpu_bytes"] or 0) >= 2 << 30)


def test_a_parked_replica_gets_no_health_checks_until_it_wakes(project, gpus):
    project.write(
        "checked.py",
        """
        import os, time, toy_gpu
        from ray import serve

        @serve.deployment(health_check_period_s=0.01)
        class Model:
            def __init__(self):
                time.sleep(1)  # Or starting again would be quicker than waking.
                toy_gpu.load_weights(100)

            def check_health(self):
                with open(f"checks-{os.getpid()}", "a") as file:
                    file.write("x")

            def __call__(self):
                return os.getpid()

        app = Model.bind()
        """,
    )
    apps = [
        {"target": "checked:app", "name": name, "route_prefix": f"/{name}"}
        | {"num_gpus": 1, "min_replicas": 0}
        for name in "ab"
    ]
    project.write("hotdesk.yaml", f"apps: {apps}")
    server = project.serve(".", env={**gpus.env, "CUDA_VISIBLE_DEVICES": "0"})

    def checks(pid):
        file = project.path / f"checks-{pid}"
        return file.stat().st_size if file.exists() else 0  # A replica answers before its first.

    a, b = server.get("/a").json(), server.get("/b").json()
    assert gpus.parked() == {a}
    as_parked, bs = checks(a), checks(b)
    wait_for(lambda: checks(b) > bs + 10)
    assert checks(a) == as_parked
    assert server.get("/a").json() == a
    wait_for(lambda: checks(a) > as_parked)


HANDLER = """
    import ctypes, os, time

    openmp = ctypes.CDLL("libgomp.so.1")

    class EndpointHandler:
        def __init__(self, path):
            if chosen := os.environ.get("CHOSEN"):
                os.environ["OMP_NUM_THREADS"] = chosen

        def __call__(self, data):
            time.sleep(data["inputs"])
            return os.getpid(), openmp.omp_get_max_threads()
"""


@pytest.mark.parametrize(("chosen", "shared"), [("", 2), ("3", 4)])
def test_pools_shrink_as_replicas_are_added_unless_the_code_chose(project, chosen, shared):
    project.env = {name: project.env[name] for name in project.env if "NUM_THREADS" not in name}
    project.write("handler.py", HANDLER)
    server = project.serve(".", "--cpus", "4", "--max-replicas", "2", env={"CHOSEN": chosen})
    first, threads = server.post("/", {"inputs": 0}).json()
    assert threads == 4

    def sizes():
        replies = [server.later("POST", "/", {"inputs": 0.1}) for _ in range(8)]
        return dict(reply.result().json() for reply in replies)

    wait_for(lambda: len(sizes()) == 2)
    assert wait_for(lambda: sizes().get(first)) == shared  # The other may take a whole round.
