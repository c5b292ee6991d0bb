"""Which replica sits on which GPU. The driver is simulated."""

import pytest
from harness import wait_for
from models import Machine, model, write_machine
from simgpu import CONTEXT_MIB, SimulatedGpus
from updating import AWAITS_FILE, write_app

IDLE = {"min_replicas": 0, "max_replicas": 1}
IDLE_AFTER_S = 2


def hold_beside_an_idle_app(machine, busy, idle):
    """Holds a request to `busy` at "gate", once `idle` has been unused for long enough to be idle.

    Between two replicas that are both idle, or both in use, their measured start times decide.
    """
    wait_for(lambda: machine.deployment(idle)["gpu_bytes"])
    wait_for(lambda: not machine.replicas(idle)[0]["running"])
    machine.ask(busy, f"work_s={IDLE_AFTER_S}")
    return machine.hold(busy, "gate")


def test_fractions_share_a_gpu_and_whole_ones_do_not(project):
    gpus = SimulatedGpus([4096] * 3)
    apps = {"half": model(500, num_gpus=0.5, replicas=2), "two": model(500, num_gpus=2)}
    machine = Machine(project, {**apps, "cpu": model()}, env=gpus.env)

    shared, other = (replica["gpus"] for replica in machine.replicas("half"))
    whole = machine.ask("two")["devices"].split(",")
    half = machine.ask("half")["devices"]
    assert shared == other == [gpus.uuid(int(half))]
    assert sorted([half, *whole]) == ["0", "1", "2"]
    assert machine.ask("cpu")["devices"] == ""
    assert machine.deployment("half")["gpu_bytes"] == (500 + CONTEXT_MIB) << 20
    assert "half/Model (2)" in project.hotdesk("status").stdout


def test_an_inherited_choice_of_gpus_is_respected(project):
    gpus = SimulatedGpus([4096] * 3)
    env = {**gpus.env, "CUDA_VISIBLE_DEVICES": "2"}
    machine = Machine(project, {"a": model(500, num_gpus=1, replicas=2)}, env=env)
    assert [replica["gpus"] for replica in machine.replicas("a")] == [[gpus.uuid(2)]]


def test_no_share_spans_devices_and_status_says_why_the_third_waits(project):
    gpus = SimulatedGpus([4096, 4096])
    machine = Machine(project, {"a": model(500, num_gpus=0.6, replicas=3)}, env=gpus.env)
    assert len(machine.replicas("a")) == 2
    reason = "a/Model waits for a seat: GPU 0 is held by a/Model (1 replica); GPU 1 is held by"
    assert reason in project.hotdesk("status").stdout
    machine.server.wait_for_text(reason)


def test_an_idle_replica_makes_way_for_a_larger_share(project):
    gpus = SimulatedGpus([4096, 4096])
    apps = {name: model(500, num_gpus=0.5, **IDLE) for name in "ab"}
    machine = Machine(project, {**apps, "c": model(500, num_gpus=0.8, **IDLE)}, env=gpus.env)
    first, second = machine.ask("a"), machine.ask("b")
    assert first["devices"] != second["devices"]
    hold_beside_an_idle_app(machine, "b", idle="a")
    assert machine.ask("c")["devices"] == first["devices"]
    assert [replica["pid"] for replica in machine.replicas("b")] == [second["pid"]]
    machine.open("gate")


def test_an_idle_replica_leaves_before_an_older_one_that_is_in_use(project):
    gpus = SimulatedGpus([4096], checkpoint="lock-only")  # Or a slow start would get it parked.
    apps = {name: model(500, num_gpus=0.5, **IDLE) for name in "abc"}
    machine = Machine(project, apps, env=gpus.env)
    pids = {name: machine.ask(name)["pid"] for name in "ab"}
    hold_beside_an_idle_app(machine, "a", idle="b")
    pids["c"] = machine.ask("c")["pid"]
    assert set(gpus.processes()) == {pids["a"], pids["c"]}
    assert machine.events("b/Model stops a replica on GPU 0: it has been idle for")
    machine.open("gate")


@pytest.mark.parametrize("settings", [{}, {"pid_offset": 100000}], ids=["host", "container"])
def test_measured_bytes_limit_what_shares_would_allow(project, settings):
    gpus = SimulatedGpus([4096], **settings)
    machine = Machine(project, {"a": model(1500, num_gpus=0.1, replicas=4)}, env=gpus.env)
    assert len(machine.replicas("a")) == 2
    assert "496 MiB free of the 1.76 GiB needed" in machine.deployment("a")["waits_because"]
    assert gpus.counters()["out_of_memory"] == 0


def test_what_other_programs_hold_is_not_ours_until_they_leave(project):
    with SimulatedGpus([4096, 4096]) as gpus:
        other = gpus.occupy(3000, device=0)
        machine = Machine(project, {"a": model(2000, num_gpus=1, replicas=2)}, env=gpus.env)
        assert [replica["gpus"] for replica in machine.replicas("a")] == [[gpus.uuid(1)]]
        assert "other programs hold 2.93 GiB" in machine.deployment("a")["waits_because"]
        other.kill()
        machine.wait_for("a", 2)
        assert gpus.counters()["out_of_memory"] == 0


def test_other_programs_are_watched_while_no_replica_has_a_seat(project):
    with SimulatedGpus([4096, 4096]) as gpus:
        machine = Machine(project, {"a": model(2000, num_gpus=1, **IDLE)}, env=gpus.env)
        gpus.occupy(3000, device=0)
        wait_for(lambda: machine.server.status()["gpus"][0]["foreign_bytes"] == 3000 << 20)
        assert machine.ask("a")["devices"] == "1"
        assert gpus.counters()["out_of_memory"] == 0


def test_a_constructor_that_runs_out_gets_room_and_another_try(project):
    gpus = SimulatedGpus([4096])
    apps = {"small": model(1000, num_gpus=0.25), "large": model(3000, num_gpus=0.25, **IDLE)}
    machine = Machine(project, apps, env=gpus.env)
    reply = machine.hold("large", "gate")  # Once it is idle, `small` takes the GPU back.
    wait_for(lambda: machine.deployment("large")["gpu_bytes"])
    on_gpu = list(gpus.processes())
    assert machine.replicas("small") == []
    assert len(machine.events("ran out of GPU memory as it loaded, and will try again")) == 1
    machine.open("gate")
    assert on_gpu == [reply.result().json()["pid"]]
    assert "Traceback" not in machine.server.log()


def test_a_model_that_is_larger_than_the_gpu_is_an_error_at_start(project):
    target = write_machine(project, {"a": model(5000, num_gpus=1)})
    gpus = SimulatedGpus([4096])
    said = project.refuse(target, env=gpus.env)
    assert said.count("RuntimeError: CUDA error 2") == 1


def test_a_start_that_other_programs_leave_no_room_for_says_what_they_hold(project):
    with SimulatedGpus([4096]) as gpus:
        gpus.occupy(3072)
        said = project.refuse(write_machine(project, {"a": model(2000, num_gpus=1)}), env=gpus.env)
    assert said.count("other programs hold 3 GiB of the 4 GiB on GPU 0") == 1


def test_with_no_minimum_a_model_that_is_larger_than_the_gpu_gets_a_503_that_says_so(project):
    gpus = SimulatedGpus([4096])
    reply = Machine(project, {"a": model(5000, num_gpus=1, **IDLE)}, env=gpus.env).server.get("/a")
    assert (reply.status, "out of GPU memory with all the room" in reply.text) == (503, True)


def test_running_out_in_a_request_moves_a_neighbour(project):
    gpus = SimulatedGpus([4096], checkpoint="lock-only")  # Or a slow start would get it parked.
    apps = {name: model(1000, num_gpus=0.5, evictable=True) for name in "ab"}
    machine = Machine(project, apps, env=gpus.env)
    assert machine.server.get("/a?grow=2000").status == 500
    wait_for(lambda: len(gpus.processes()) == 1)
    assert machine.server.get("/a?grow=2000").status == 200
    assert machine.events("b/Model stops a replica on GPU 0: a replica there ran out of GPU memory")


def test_a_replica_with_a_fatal_cuda_error_is_replaced(project):
    gpus = SimulatedGpus([4096])
    machine = Machine(project, {"a": model(500, num_gpus=1)}, env=gpus.env)
    before = machine.ask("a")["pid"]
    assert machine.server.get("/a?cuda_error=1").status == 500
    assert machine.ask("a")["pid"] != before


@pytest.mark.parametrize("driver", [{}, {"list": "merged"}], ids=["host", "gvisor"])
def test_an_import_that_uses_the_gpu_counts_against_its_deployment(project, driver):
    gpus = SimulatedGpus([4096, 4096], **driver)
    project.write(
        "eager.py",
        """
        import os, toy_gpu
        from ray import serve

        toy_gpu.load_weights(1500)

        @serve.deployment(num_replicas=2, ray_actor_options={"num_gpus": 1})
        def model(request):
            return os.getpid()

        app = model.bind()
        """,
    )
    machine = Machine(project, {"a": {"target": "eager:app", "app_dir": "."}}, env=gpus.env)
    seated = {replica["pid"]: replica["gpus"] for replica in machine.replicas("a")}
    assert seated == {pid: [gpus.uuid(gpu)] for gpu in (0, 1) for pid in gpus.processes(gpu)}
    assert len(seated) == 2
    assert machine.deployment("a")["gpu_bytes"] == (1500 + CONTEXT_MIB) << 20


@pytest.mark.parametrize(
    "driver",
    [{"pid_offset": 100000}, {"list": "merged"}, {"list": "unsupported"}],
    ids=["container", "gvisor", "wsl"],
)
def test_with_no_figure_by_pid_apps_that_start_together_get_their_own_sizes(project, driver):
    gpus = SimulatedGpus([8192], **driver)
    sizes = {"large": 2200, "small": 500, "middling": 900}
    apps = {name: model(size, num_gpus=0.25, load_s=0.3) for name, size in sizes.items()}
    apps["small"]["replicas"] = 2
    machine = Machine(project, apps, env=gpus.env)
    for name, size in sizes.items():
        assert machine.deployment(name)["gpu_bytes"] == (size + CONTEXT_MIB) << 20
    (gpu,) = machine.server.status()["gpus"]
    assert (gpu["foreign_bytes"], gpu["is_measured_by_pid"]) == (0, False)
    machine.server.wait_for_log("waits for another to load on its GPU")


def test_with_no_figure_by_pid_growth_under_a_request_is_the_replicas(project):
    gpus = SimulatedGpus([4096], list="merged")
    machine = Machine(project, {name: model(500, num_gpus=0.5) for name in "ab"}, env=gpus.env)
    machine.ask("a", "grow=1000")
    wait_for(lambda: machine.deployment("a")["gpu_bytes"] == (1500 + CONTEXT_MIB) << 20)
    assert machine.deployment("b")["gpu_bytes"] == (500 + CONTEXT_MIB) << 20
    assert machine.server.status()["gpus"][0]["foreign_bytes"] == 0


def test_with_no_figure_by_pid_a_constructor_may_call_a_neighbour(project):
    gpus = SimulatedGpus([4096], list="merged")
    project.write(
        "graph.py",
        """
        import toy_gpu
        from ray import serve

        half = {"num_gpus": 0.5}

        @serve.deployment(autoscaling_config={"min_replicas": 0}, ray_actor_options=half)
        class Inner:
            def __init__(self):
                toy_gpu.load_weights(500)

            def __call__(self):
                return "warm"

        @serve.deployment(ray_actor_options=half)
        class Outer:
            async def __init__(self, inner):
                self.answer = await inner.remote()

            def __call__(self, request):
                return self.answer

        app = Outer.bind(Inner.bind())
        """,
    )
    machine = Machine(project, {"a": {"target": "graph:app", "app_dir": "."}}, env=gpus.env)
    assert machine.server.get("/a").text == "warm"
    machine.server.wait_for_log("Inner replica 2 waits for another to load on its GPU")


def test_in_a_container_a_program_that_came_during_a_start_is_not_held_against_it(project):
    loads = "import toy_gpu; toy_gpu.load_weights(1000)"
    write_app(project, 1, module="gated", constructor=f"{AWAITS_FILE}\n        {loads}")
    app = {"target": "gated:app", "app_dir": ".", "num_gpus": 1, "downscale_delay_s": 1, **IDLE}
    with SimulatedGpus([4096], pid_offset=100000) as gpus:
        machine = Machine(project, {"a": app}, env=gpus.env, max_wait=0.5)
        reply = machine.server.later("GET", "/a?gate=answer")
        wait_for((project.path / "loading").exists)
        gpus.occupy(2500)
        machine.open("go")
        wait_for(lambda: machine.deployment("a")["gpu_bytes"] == (3500 + CONTEXT_MIB) << 20)
        machine.open("answer")
        assert reply.result().status == 200
        wait_for(lambda: machine.deployment("a")["replicas"] == [])
        assert machine.deployment("a")["gpu_bytes"] == (1000 + CONTEXT_MIB) << 20
        assert machine.server.get("/a").status == 200


def test_in_a_container_running_out_beside_another_program_is_not_held_against_it(project):
    apps = {
        "a": model(500, num_gpus=0.5, downscale_delay_s=5, **IDLE),
        "b": model(200, num_gpus=0.25, evictable=True),
    }
    with SimulatedGpus([4096], pid_offset=100000, checkpoint="lock-only") as gpus:
        machine = Machine(project, apps, env=gpus.env, max_wait=0.5)
        reply = machine.hold("a", "gate")
        wait_for(lambda: machine.deployment("a")["gpu_bytes"])
        gpus.occupy(2000)
        wait_for(lambda: machine.deployment("a")["gpu_bytes"] > 2000 << 20)
        machine.open("gate")
        assert reply.result().status == 200
        assert machine.server.get("/a?grow=1000").status == 500
        machine.server.wait_for_text("ran out of GPU memory, and is given more room")
        wait_for(lambda: machine.deployment("a")["replicas"] == [])
        assert machine.server.get("/a").status == 200


def test_in_a_container_a_late_import_is_not_taken_for_another_program(project):
    gpus = SimulatedGpus([4096, 4096], pid_offset=100000)
    project.write(
        "eager.py",
        """
        import time, toy_gpu
        from ray import serve

        toy_gpu.load_weights(1500)
        time.sleep(1.5)  # Long enough to be sampled.
        share = dict([("num_" + "gpus", 1)])  # Not to be guessed, so that it is imported again.

        @serve.deployment(autoscaling_config={"min_replicas": 0}, ray_actor_options=share)
        def model(request):
            return {}

        app = model.bind()
        """,
    )
    machine = Machine(project, {"a": {"target": "eager:app", "app_dir": "."}}, env=gpus.env)
    machine.ask("a")
    wait_for(lambda: machine.deployment("a")["gpu_bytes"] == (1500 + CONTEXT_MIB) << 20)
    assert [gpu["foreign_bytes"] for gpu in machine.server.status()["gpus"]] == [0, 0]


@pytest.mark.parametrize(
    ("apps", "message"),
    [
        ({"a": model(num_gpus=2)}, "a/Model asks for 2 GPUs for each replica, and there is 1"),
        ({"a": model(num_gpus=1, gpu_memory="8GiB")}, "gpu_memory of 8 GiB, more than any GPU"),
        ({"a": model(num_gpus=1, replicas=2, pinned=True)}, "pinned replicas do not all fit"),
        (
            {"a": model(num_gpus=1, pinned=True), "b": model(num_gpus=0.1, **IDLE)},
            "b/Model can never have a seat, because pinned replicas hold the GPUs",
        ),
    ],
)
def test_what_can_never_fit_is_an_error_at_start(project, apps, message):
    target, gpus = write_machine(project, apps), SimulatedGpus([4096])
    assert message in project.refuse(target, env=gpus.env)
    checked = project.hotdesk("check", target, env=gpus.env)
    assert (checked.returncode, message in checked.stderr) == (1, True)


def test_what_turns_out_not_to_fit_gets_a_503_with_the_reason(project):
    gpus = SimulatedGpus([4096])
    apps = {
        "a": model(2500, num_gpus=0.5, pinned=True),
        "b": model(2500, num_gpus=0.5, **IDLE),
    }
    reply = Machine(project, apps, env=gpus.env, max_wait=0.5).server.get("/b")
    assert reply.status == 503
    assert (
        "b/Model cannot get a replica: GPU 0 is held by a/Model (1 replica, pinned)" in reply.text
    )


def test_with_no_gpu_the_error_names_the_flag_that_runs_it_anyway(project):
    apps, env = {"a": model(num_gpus=0.5)}, {"CUDA_VISIBLE_DEVICES": ""}
    said = project.refuse(write_machine(project, apps), env=env)
    assert "a/Model asks for a GPU, and there is none" in said
    assert "--no-gpu" in said
    assert Machine(project, apps, "--no-gpu", env=env).ask("a")["devices"] == ""


def test_an_import_that_fails_for_want_of_a_driver_names_the_flag_too(project):
    project.write("needy.py", "raise OSError('libcuda.so.1: cannot open shared object file')")
    target = write_machine(project, {"a": {"target": "needy:app", "app_dir": ".", "num_gpus": 1}})
    said = project.refuse(target, env={"CUDA_VISIBLE_DEVICES": ""})
    assert "cannot open shared object file" in said
    assert "--no-gpu" in said


def test_a_lost_gpu_is_not_blamed_on_other_programs(project):
    gpus = SimulatedGpus([4096, 4096], nvml="ok")
    machine = Machine(project, {"a": model(500, num_gpus=1, **IDLE)}, env=gpus.env)
    gpus.set(nvml="lost")
    machine.server.wait_for_log("GPU 1 gets no new replica until it answers again")
    assert "GPU 1 does not answer" in project.hotdesk("status").stdout
    assert machine.ask("a")["devices"] == "0"


def test_a_gpu_that_is_left_out_is_named(project):
    gpus = SimulatedGpus([4096, 4096], mode="mig-last")
    machine = Machine(project, {"a": model(500, num_gpus=1)}, env=gpus.env)
    machine.server.wait_for_log("GPU 1 is in MIG mode.*so it is not used")
