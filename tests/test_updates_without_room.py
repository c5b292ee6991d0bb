"""Updates on a machine that cannot hold both versions. The GPU driver is simulated."""

import json

import pytest
from harness import PATIENCE_S, begin_reply, head, wait_for
from models import PARKABLE_LOAD_S
from simgpu import TOY_GPU, SimulatedGpus
from updating import (
    AWAITS_FILE,
    FAILS,
    begin,
    deploy,
    fail_to_deploy,
    traffic,
    versions_seen,
    wait_for_one_version,
    write_app,
    write_config,
)

LOADS = "import toy_gpu; toy_gpu.load_weights({})"
LOADS_SLOWLY = f"{LOADS.format(500)}; time.sleep({PARKABLE_LOAD_S})"


def serve(project, target, *flags, **driver):
    gpus = SimulatedGpus([4096], **driver)
    project.write("toy_gpu.py", TOY_GPU)
    return gpus, project.serve(target, *flags, env=gpus.env)


@pytest.mark.parametrize(
    ("share", "mebibytes", "settings"),
    [(0.25, 2500, ""), (1, 500, ", pinned: true")],
    ids=["bytes", "pinned"],
)
def test_requests_are_held_across_the_swap_and_the_old_version_comes_back(
    project, share, mebibytes, settings
):
    loads = LOADS.format(mebibytes)
    project.write("hotdesk.yaml", f"apps: [{{target: 'model:app'{settings}}}]")
    write_app(project, 1, gpus=share, constructor=loads)
    gpus, server = serve(project, "hotdesk.yaml")
    with traffic(server) as answers:
        write_app(project, 2, gpus=share, constructor=f"{loads}; {FAILS}")
        assert "corrupt" in fail_to_deploy(project, "hotdesk.yaml")
        assert server.get().json()["version"] == 1
        write_app(project, 3, gpus=share, constructor=loads)
        deploy(project, "hotdesk.yaml")
    assert versions_seen(answers) == [1, 3]
    server.wait_for_text("no room for the new version")
    assert gpus.counters()["out_of_memory"] == 0
    wait_for_one_version(server)
    assert list(gpus.processes()) == [answers[0][-1]["pid"]]


@pytest.mark.plain
def test_the_room_comes_from_the_old_version_and_not_from_an_idle_neighbour(project):
    for module in "ab":
        write_app(project, 1, module=module, gpus=0.5, constructor=LOADS.format(500))
    write_config(project, a={}, b={})
    gpus, server = serve(project, "serve.yaml")
    neighbour = server.get("/b").json()
    with traffic(server, "/a"):
        write_app(project, 2, module="a", gpus=0.5, constructor=LOADS.format(500))
        assert deploy(project, "serve.yaml") == {"a": "replaced", "b": "unchanged"}
    assert neighbour["pid"] in gpus.processes()

    write_app(project, 3, module="a", gpus=2)
    assert "asks for 2 GPUs" in fail_to_deploy(project, "serve.yaml")
    write_app(project, 3, module="a", gpus=0.5, constructor=LOADS.format(5000))
    assert "CUDA error 2" in fail_to_deploy(project, "serve.yaml")
    assert server.get("/a").json()["version"] == 2


def test_a_parked_replica_takes_a_new_user_config_as_it_wakes(project):
    for module in "ab":
        write_app(project, 1, module=module, gpus=1, constructor=LOADS_SLOWLY)
    lazy = {"autoscaling_config": {"min_replicas": 0}}
    write_config(project, a={"user_config": 1, **lazy}, b=lazy)
    gpus, server = serve(project, "serve.yaml")
    before = server.get("/a").json()
    server.get("/b")
    write_config(project, a={"user_config": 2, **lazy}, b=lazy)
    assert deploy(project, "serve.yaml") == {"a": "reconfigured", "b": "unchanged"}
    assert gpus.parked() == {before["pid"]}
    assert server.get("/a").json() == {**before, "config": 2}


def test_a_model_that_loads_at_import_is_swapped_too(project):
    loads = LOADS.format(2500)
    write_app(project, 1, gpus=1, at_import=loads)
    _, server = serve(project, "model:app")
    with traffic(server) as answers:
        write_app(project, 2, gpus=1, at_import=loads, constructor=FAILS)
        assert "corrupt" in fail_to_deploy(project, "model:app")
        assert server.get().json()["version"] == 1
        write_app(project, 3, gpus=1, at_import=loads)
        deploy(project, "model:app")
    assert versions_seen(answers) == [1, 3]


@pytest.mark.plain
@pytest.mark.parametrize("where", ["constructor", "at_import"])
def test_versions_take_turns_in_host_memory(project, where):
    """Each constructor sees whether the last version's process is still there."""
    loads = {where: "globals()['weights'] = b'w' * (200 << 20)"}
    write_app(project, 1, **loads)
    server = project.serve("model:app", "--memory", "400MiB")
    old = server.get().json()["pid"]
    alone = f"assert not os.path.exists('/proc/{old}'); {loads[where]}"
    with traffic(server) as answers:
        write_app(project, 2, **{where: alone})
        deploy(project, "model:app")
    assert versions_seen(answers) == [1, 2]


@pytest.mark.plain
def test_a_version_that_left_for_an_import_is_replaced_although_its_code_is_the_same(project):
    loads = "weights = b'w' * (200 << 20)"
    write_app(project, 1, at_import=loads)
    server = project.serve("model:app", "--memory", "400MiB")
    write_app(project, 1, at_import=loads)
    assert deploy(project, "model:app", "--replicas", "2") == {"default": "replaced"}
    assert server.get().json()["version"] == 1


STREAMS = """
import asyncio, os, toy_gpu
from starlette.responses import StreamingResponse
from ray import serve

{at_import}

async def ticks():
    while True:
        yield b"tick\\n"
        await asyncio.sleep(0.05)

@serve.deployment(ray_actor_options={{"num_cpus": 0, "num_gpus": 1}})
def model(request):
    if "stream" in request.query_params:
        return StreamingResponse(ticks())
    return {{"version": {version}, "pid": os.getpid()}}

app = model.bind()
"""


@pytest.mark.parametrize("at_import", ["", LOADS.format(2500)], ids=["seat", "import"])
def test_the_old_version_serves_on_while_an_endless_stream_keeps_its_room(project, at_import):
    project.write("model.py", STREAMS.format(version=1, at_import=at_import))
    _, server = serve(project, "model:app")
    with server.connect(head("/?stream")) as connection:
        stream = begin_reply(connection)
        project.write("model.py", STREAMS.format(version=2, at_import=at_import))
        update = begin(project, "deploy", "model:app")
        server.wait_for_text("serves on until")
        assert any("deploy with --drain-timeout" in line for line in update.stderr)
        assert server.get().json()["version"] == 1
        assert stream.readline() == b"tick\n"
        update.kill()
        update.communicate(timeout=PATIENCE_S)
        deploy(project, "model:app", "--drain-timeout", "0")
    assert server.get().json()["version"] == 2


GRAPH = """
import asyncio
from ray import serve

@serve.deployment(ray_actor_options={{"num_gpus": 1}})
class Model:
    def __init__(self):
        import toy_gpu
        toy_gpu.load_weights(500)
        print("loaded version", {version})

    def version(self):
        return {version}

@serve.deployment
class Front:
    def __init__(self, model):
        self.model = model

    async def __call__(self):
        await asyncio.sleep(0.02)
        return {{"version": await self.model.version.remote()}}

app = Front.bind(Model.bind())
"""


def test_a_graphs_requests_wait_at_its_door_so_the_old_model_never_loads_again(project):
    project.write("graph.py", GRAPH.format(version=1))
    gpus, server = serve(project, "graph:app")
    with traffic(server) as answers:
        project.write("graph.py", GRAPH.format(version=2))
        deploy(project, "graph:app")
    assert versions_seen(answers) == [1, 2]
    assert server.log().count("loaded version") == 2
    assert gpus.counters()["restores"] == 0


@pytest.mark.plain
@pytest.mark.parametrize("path", ["b", "staying,b"])
def test_apps_that_leave_for_an_import_finish_their_calls_to_each_other(project, path):
    def write(version):
        for module in "ab":
            write_app(project, version, module=module, at_import="weights = b'w' * (120 << 20)")

    write(1)
    write_app(project, 1, module="staying")
    write_config(project, a={}, b={}, staying={})
    server = project.serve("serve.yaml", "--memory", "450MiB")
    reply = server.later("POST", f"/a?gate=on&calls={path}")
    wait_for((project.path / "at-on").exists)
    write(2)
    update = begin(project, "deploy", "serve.yaml")
    server.wait_for_text("b stops, and its requests wait")
    project.write("on", "")
    assert reply.result().json() == 1
    update.communicate(timeout=PATIENCE_S)
    assert server.get("/b").json()["version"] == 2


@pytest.mark.plain
def test_apps_of_one_module_leave_nothing_of_its_import_behind(project):
    library = """
        import os
        assert not os.path.exists("importer/status")
        os.symlink(os.path.realpath("/proc/self"), "next")
        os.replace("next", "importer")
        table = b"t" * (200 << 20)
    """
    project.write("site/library.py", library)
    project.write("site/library-1.dist-info/METADATA", "")
    apps = [{"target": "model:app", "name": name, "route_prefix": f"/{name}"} for name in "ab"]
    project.write("hotdesk.yaml", json.dumps({"apps": apps}))
    write_app(project, 1, at_import="import library")
    server = project.serve("hotdesk.yaml", "--memory", "400MiB", env={"PYTHONPATH": "site"})
    write_app(project, 2, at_import="import library")
    deploy(project, "hotdesk.yaml")
    assert server.get("/a").json()["version"] == 2


def test_settings_that_a_waking_replica_refuses_are_not_blamed_on_new_code(project):
    for module in "ab":
        write_app(project, 1, module=module, gpus=1, constructor=LOADS_SLOWLY)
    lazy = {"autoscaling_config": {"min_replicas": 0}}
    write_config(project, a={"user_config": 1, **lazy}, b=lazy)
    _, server = serve(project, "serve.yaml")
    server.get("/a")
    server.get("/b")
    write_config(project, a={"user_config": "bad", **lazy}, b=lazy)
    deploy(project, "serve.yaml")

    write_app(project, 2, module="a", constructor=AWAITS_FILE)
    update = begin(project, "deploy", "serve.yaml")
    wait_for((project.path / "loading").exists)
    server.later("GET", "/a")
    server.wait_for_text("refused its settings")
    update.kill()
    update.communicate(timeout=PATIENCE_S)


def test_settings_are_not_taken_as_good_because_their_replica_is_being_parked(project):
    for module in "ab":
        write_app(project, 1, module=module, gpus=1, constructor=LOADS_SLOWLY)
    lazy = {"autoscaling_config": {"min_replicas": 0}}
    write_config(project, a={"user_config": 1, **lazy}, b=lazy)
    _, server = serve(project, "serve.yaml")
    server.get("/a")
    write_config(project, a={"user_config": "bad in the end", **lazy}, b=lazy)
    update = begin(project, "deploy", "serve.yaml")
    wait_for((project.path / "configuring").exists)
    reply = server.later("GET", "/b")
    server.wait_for_text("a/Model parks a replica")
    project.write("go", "")
    assert "refused its new settings" in update.communicate(timeout=PATIENCE_S)[1]
    assert reply.result().status == 200
    assert server.get("/a").json()["config"] == 1
