"""`@serve.multiplexed`, and which replica gets a model's requests."""

import json

import pytest
from harness import Project

pytestmark = pytest.mark.xdist_group("multiplexing")

APP = """
    import asyncio, os
    from ray import serve

    events = []

    class Model:
        def __init__(self, name):
            self.name, self.is_loaded = name, True

        def __del__(self):
            if self.is_loaded:
                events.append(f"-{self.name}")
            self.is_loaded = False

    @serve.multiplexed(max_num_models_per_replica=2)
    async def load(name):
        events.append(f"+{name}")
        await asyncio.sleep(0.02)
        if name == "broken":
            raise OSError("no such model")
        return Model(name)

    @serve.deployment(max_ongoing_requests=10)
    class Cache:
        async def __call__(self, request):
            events.clear()
            for names in await request.json():
                await asyncio.gather(*map(load, names), return_exceptions=True)
            return events

    @serve.deployment(num_replicas=2, max_ongoing_requests=1)
    class Zoo:
        @serve.multiplexed
        async def model(self, name):
            return name.upper()

        async def __call__(self, request=None):
            model = await self.model(serve.get_multiplexed_model_id())
            if request:
                await asyncio.sleep(float(request.query_params.get("seconds", 0)))
            return [model, os.getpid()]

    @serve.deployment
    class Batched:
        @serve.batch(max_batch_size=4, batch_wait_timeout_s=0.2)
        async def __call__(self, names):
            return [[serve.get_multiplexed_model_id(), names]] * len(names)

    @serve.deployment
    class Front:
        def __init__(self, batched):
            self.handles = {"zoo": serve.get_app_handle("zoo"), "batched": batched}

        async def __call__(self, request):
            callee, names = await request.json()
            handles = [self.handles[callee].options(multiplexed_model_id=name) for name in names]
            if callee == "zoo":
                return [await handle.remote() for handle in handles]
            return await asyncio.gather(*(h.remote(name) for h, name in zip(handles, names)))

    class Shelf:
        @serve.multiplexed
        async def model(self, name):
            return name.upper()

    @serve.deployment(num_replicas=2)
    class Given:
        def __init__(self, shelf):
            self.shelf = shelf

        async def __call__(self):
            return [await self.shelf.model(serve.get_multiplexed_model_id()), os.getpid()]

    cache, zoo, front = Cache.bind(), Zoo.bind(), Front.bind(Batched.bind())
    given = Given.bind(Shelf())
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Project(tmp_path_factory.mktemp("multiplexing")) as project:
        project.write("main.py", APP)
        apps = [
            {"name": name, "route_prefix": f"/{name}", "import_path": f"main:{name}"}
            for name in ("zoo", "cache", "front", "given")
        ]
        project.write("serve.json", json.dumps({"applications": apps}))
        yield project.serve("serve.json")


def visit(server, name, seconds=0, header="serve_multiplexed_model_id"):
    return server.later("GET", f"/zoo?seconds={seconds}", headers={header: name})


def wait_until_each_model_has_one_replica(ask):
    """Affinity gives way to a replica that stalls, as one may here, so it tries with new models."""
    for attempt in range(5):
        places = set(map(tuple, ask(f"a{attempt}", f"b c{attempt}")))
        if len(places) == len({pid for _, pid in places}) == 2:
            return
    pytest.fail(f"the models and their replicas were {places}")


def test_the_least_recently_used_model_is_unloaded_before_the_next_is_loaded_once(server):
    steps = [["a", "a", "a"], ["b"], ["a"], ["c"], ["broken", "broken"], ["broken"]]
    events = ["+a", "+b", "-b", "+c", "-a", "+broken", "+broken"]
    assert server.post("/cache", steps).json() == events


def test_a_models_requests_stay_with_its_replica_however_they_name_it(server):
    def ask(a, b):
        names = [a, b, a, b, b, a]
        answers = [visit(server, name).result().json() for name in names]
        answers += [visit(server, a, header="Serve-Multiplexed-Model-Id").result().json()]
        return answers + server.post("/front", ["zoo", names]).json()

    wait_until_each_model_has_one_replica(ask)


def test_a_loader_counts_even_in_an_object_that_the_constructor_is_given(server):
    def ask(*names):
        headers = [{"serve_multiplexed_model_id": name} for name in names * 6]
        return [server.get("/given", headers=each).json() for each in headers]

    wait_until_each_model_has_one_replica(ask)


def test_a_hot_model_is_loaded_by_the_second_replica_too(server):
    replies = [visit(server, "hot", 0.1) for _ in range(8)]
    assert {reply.result().json()[1] for reply in replies} == set(server.replica_pids())


def test_a_batch_is_for_one_model(server):
    answers = server.post("/front", ["batched", list("abab")]).json()
    assert answers == [["a", ["a", "a"]], ["b", ["b", "b"]]] * 2


def test_a_request_that_names_no_model_is_told_how_to(server):
    assert server.get("/zoo").status == 500
    server.wait_for_log("the model's id is empty. Send the header serve_multiplexed_model_id")
