"""`share_weights`: one constructor, and replicas that are their own in every other way."""

import json
import os
import signal
import textwrap

import pytest
from harness import wait_for
from simgpu import SimulatedGpus

NOTES = """
import asyncio, json, os, random

def note(what, value=None):
    with open(what, "a") as file:
        print(json.dumps([os.getpid(), value]), file=file)

note("imported")
"""

SERVE = """
from ray import serve

@serve.deployment(num_replicas=3)
class Model:
    async def __init__(self):
        note("constructed")
        self.weights = 42
{}

    def check_health(self):
        if not hasattr(self, "has_noted"):
            self.has_noted = True
            context = serve.get_replica_context()
            note("started", [context.rank.rank, context.servable_object is self, random.random()])

    def __call__(self, request):
        return self.weights

    def __del__(self):
        note("destroyed")

app = Model.bind()
"""

HANDLER = """
class EndpointHandler:
    def __init__(self, path):
        note("constructed")
        self.weights = asyncio.run(asyncio.sleep(0, 42))

    def __call__(self, data):
        return self.weights
"""

FACTORY = """
import contextlib, fastapi

def make():
    note("constructed")

    @contextlib.asynccontextmanager
    async def lifespan(app):
        note("started")
        yield

    app = fastapi.FastAPI(lifespan=lifespan)
    app.post("/")(lambda: 42)
    return app
"""


def notes(project, what):
    return [json.loads(line) for line in (project.path / what).read_text().splitlines()]


def serve(project, *arguments):
    server = project.serve(*arguments)
    wait_for(lambda: len(server.replica_pids()) == 3)
    assert server.post("/", {"inputs": ""}).json() == 42
    return server


def write_serve_app(project, constructor="", module=""):
    project.write("main.py", NOTES + module + SERVE.format(textwrap.indent(constructor, " " * 8)))
    return "main:app"


def test_a_serve_class_is_constructed_once_and_each_replica_has_its_own_life(project):
    target = write_serve_app(project, "await asyncio.to_thread(int)")
    server = serve(project, target, "--share-weights")
    pids = sorted(server.replica_pids())
    assert server.deployment()["weights_not_shared_because"] is None
    ranks, are_servable, draws = zip(*dict(notes(project, "started")).values(), strict=True)
    assert (sorted(ranks), all(are_servable), len(set(draws))) == ([0, 1, 2], True, 3)
    assert server.stop() == 0
    assert len(notes(project, "constructed")) == len(notes(project, "imported")) == 1
    assert sorted(pid for pid, _ in notes(project, "destroyed")) == pids


def test_a_seed_that_the_constructor_chose_holds_in_every_replica(project):
    serve(project, write_serve_app(project, "random.seed(1)"), "--share-weights")
    assert len({draw for _, (_, _, draw) in notes(project, "started")}) == 1


def test_a_handler_is_constructed_once(project):
    project.write("model/handler.py", NOTES + HANDLER)
    project.write("hotdesk.yaml", "apps: [{target: model, replicas: 3, share_weights: true}]")
    serve(project, "hotdesk.yaml")
    assert len(notes(project, "constructed")) == 1


def test_an_asgi_factory_runs_once_and_its_lifespan_in_each_replica(project):
    project.write("main.py", NOTES + FACTORY)
    server = serve(project, "main:make", "--replicas", "3", "--share-weights")
    assert len(notes(project, "constructed")) == 1
    assert sorted(pid for pid, _ in notes(project, "started")) == sorted(server.replica_pids())


HAZARDS = {
    "file": ("self.file = open('main.py')", "main.py open"),
    "task": ("asyncio.create_task(asyncio.sleep(300))", "left an asyncio task running"),
    "timer": ("asyncio.get_running_loop().call_later(300, int)", "left a callback"),
    "loop": ("self.loop = asyncio.get_running_loop()", "kept the event loop"),
    "identity": ("self.id = serve.get_replica_context().replica_tag", "get_replica_context"),
}


@pytest.mark.parametrize(("code", "reason"), HAZARDS.values(), ids=HAZARDS)
def test_a_constructor_that_cannot_be_shared_runs_in_each_replica(project, code, reason):
    server = serve(project, write_serve_app(project, code), "--share-weights")
    assert reason in server.deployment()["weights_not_shared_because"]
    assert server.deployment()["not_forked_because"] is None
    server.wait_for_text("cannot share its weights")
    assert "does not share its weights, because" in project.hotdesk("status").stdout
    assert set(server.replica_pids()) < {pid for pid, _ in notes(project, "constructed")}


def test_an_import_that_cannot_be_forked_shares_no_weights(project):
    target = write_serve_app(project, module="kept = open('main.py')")
    server = serve(project, target, "--share-weights")
    assert server.deployment()["weights_not_shared_because"].startswith("its import left")
    assert len(notes(project, "constructed")) == len(notes(project, "imported")) == 3


def test_a_constructor_that_fails_is_reported_as_a_replica_s_would_be(project):
    said = project.refuse(write_serve_app(project, "1 / 0"), "--share-weights")
    assert said.count("ZeroDivisionError") == 1


def test_lost_weights_are_loaded_again_for_the_next_replica(project):
    server = serve(project, write_serve_app(project), "--share-weights")
    [(holder, _)] = notes(project, "constructed")
    os.kill(holder, signal.SIGKILL)
    server.wait_for_log("has lost its template")
    os.kill(server.replica_pids()[0], signal.SIGKILL)
    wait_for(lambda: len(notes(project, "started")) == 4)
    assert len(notes(project, "constructed")) == 2


def test_it_is_refused_on_a_gpu(project):
    project.write("model/handler.py", NOTES + HANDLER)
    with SimulatedGpus([4096]) as gpus:
        said = project.refuse("model", "--share-weights", env=gpus.env)
    assert "runs on a GPU, so it cannot have share_weights" in said


def test_it_is_refused_for_replicas_that_are_threads(project):
    flags = "--share-weights", "--replicas-per-process", "3"
    said = project.refuse(write_serve_app(project), *flags)
    assert "has both share_weights and replicas_per_process" in said
