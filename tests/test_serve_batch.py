"""`@serve.batch`, and how a replica that batches takes requests."""

import json

import pytest
from harness import Project, begin_reply, head, wait_for

pytestmark = pytest.mark.xdist_group("serve_batch")

APP = """
import asyncio, os, time
from pathlib import Path

import cloudpickle
import numpy
from fastapi import FastAPI, HTTPException
from ray import serve
from starlette.responses import StreamingResponse

FOREVER = 3600
api = FastAPI()


def pass_gate(name):
    Path(f"{name}.{os.getpid()}.entered").touch()
    while not Path(name).exists():
        time.sleep(0.005)


@serve.batch(max_batch_size=2, batch_wait_timeout_s=FOREVER)
async def add(left, right):
    return numpy.array(left) + numpy.array(right)


@serve.deployment(max_ongoing_requests=64)
@serve.ingress(api)
class Shapes:
    async def __init__(self):
        self.warm = await self.bare("warm")
        self.copy = cloudpickle.loads(cloudpickle.dumps(Shapes.func_or_class.bare))

    @serve.batch
    async def bare(self, words):
        return [] if "none" in words else [word.upper() for word in words]

    @api.get("/bare")
    async def get_bare(self, word: str):
        return [self.warm, await self.bare(word), await self.copy(self, word)]

    @api.get("/add")
    async def get_add(self, n: int):
        return int(await (add(n, right=100) if n % 2 else add(right=200, left=n)))

    @serve.batch(max_batch_size=8, batch_wait_timeout_s=FOREVER)
    async def eight(self, numbers):
        return [numbers] * len(numbers)

    @api.get("/eight")
    async def get_eight(self, n: int):
        if n < 0:
            raise HTTPException(400)
        return await self.eight(n)

    @api.get("/retune")
    async def retune(self, size: int):
        self.eight.set_max_batch_size(size)

    @serve.batch(
        max_batch_size=32,
        batch_wait_timeout_s=0.05,
        batch_size_fn=lambda items: sum(map(len, items)),
    )
    async def rows(self, items):
        return [{"own": item, "rows": sum(map(len, items))} for item in items]

    @api.get("/rows")
    async def get_rows(self, n: int):
        return await self.rows([n] * n)

    @serve.batch(max_batch_size=2, batch_wait_timeout_s=FOREVER)
    async def count(self, limits):
        for step in range(max(limits)):
            if step == 2:
                await asyncio.to_thread(pass_gate, "count")
            yield [str(step) if step < limit else StopIteration for limit in limits]

    @api.get("/count")
    async def get_count(self, n: int):
        return StreamingResponse(self.count(n))

    @serve.batch(max_batch_size=1, max_concurrent_batches=2)
    async def two_at_once(self, gates):
        await asyncio.to_thread(pass_gate, gates[0])
        return gates

    @api.get("/two")
    async def get_two(self, gate: str):
        return await self.two_at_once(gate)


@serve.deployment(num_replicas=2, max_ongoing_requests=16)
class Pair:
    @serve.batch(max_batch_size=8, batch_wait_timeout_s=0)
    async def run(self, gates):
        if gates[0].startswith("blocking"):
            pass_gate(gates[0])
        else:
            await asyncio.to_thread(pass_gate, gates[0])
        return [[os.getpid(), len(gates)]] * len(gates)

    async def __call__(self, request):
        return await self.run(request.query_params["gate"])


shapes, pair = Shapes.bind(), Pair.bind()
"""


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Project(tmp_path_factory.mktemp("batch")) as project:
        project.write("main.py", APP)
        apps = [
            {"name": name, "route_prefix": f"/{name}", "import_path": f"main:{name}"}
            for name in ("shapes", "pair")
        ]
        project.write("serve.json", json.dumps({"applications": apps}))
        server = project.serve("serve.json")
        wait_for(
            lambda: [each["state"] for each in server.deployment(1)["replicas"]] == ["awake"] * 2
        )
        yield project, server


def together(server, paths):
    return [future.result() for future in [server.later("GET", path) for path in paths]]


def entered(project, gate):
    return [int(path.name.split(".")[1]) for path in project.path.glob(f"{gate}.*.entered")]


def test_it_works_in_a_constructor_and_after_pickling(shared):
    assert shared[1].get("/shapes/bare?word=a").json() == ["WARM", "A", "A"]


def test_a_result_of_the_wrong_length_fails_the_batch_and_says_where(shared):
    _, server = shared
    assert server.get("/shapes/bare?word=none").status == 500
    server.wait_for_log(r"main.py:\d+: bare must give one result for each of its 1 items, not 0")


def test_every_argument_becomes_a_list_however_it_was_passed(shared):
    replies = together(shared[1], ["/shapes/add?n=1", "/shapes/add?n=2"])
    assert [reply.json() for reply in replies] == [101, 202]


def test_an_invalid_request_among_eight_fails_alone_and_retuning_frees_the_rest(shared):
    _, server = shared
    futures = [server.later("GET", f"/shapes/eight?n={n}") for n in range(-1, 7)]
    assert futures.pop(0).result().status == 400
    server.wait_for_counts(running=7)
    assert server.get("/shapes/retune?size=0").status == 500
    assert server.get("/shapes/retune?size=7").status == 200
    assert [sorted(future.result().json()) for future in futures] == [[*range(7)]] * 7
    server.wait_for_text("max_batch_size must be a whole number of at least 1, not 0")


def test_batch_sizes_show_in_status(shared):
    project, server = shared
    together(server, ["/shapes/add?n=1"] * 4)

    def tally():
        tallies = {each["name"]: each for each in server.deployment()["batching"]}
        return tallies.get("add", {}).get("calls", 0) >= 4 and tallies["add"]

    found = wait_for(tally)
    assert found["rows"] == found["calls"] == 2 * found["batches"]
    assert (found["largest_rows"], found["rows_max"], found["off_because"]) == (2, 2, None)
    assert "batches of 2.0 on average (largest 2, limit 2)" in project.hotdesk("status").stdout


def test_batch_size_fn_bounds_every_batch(shared):
    sizes = [1, 20, 32, 1, 20, 11]
    *replies, too_large = together(shared[1], [f"/shapes/rows?n={n}" for n in [*sizes, 33]])
    assert [reply.json()["own"] for reply in replies] == [[n] * n for n in sizes]
    assert max(reply.json()["rows"] for reply in replies) == 32
    assert too_large.status == 500


def test_a_generator_streams_to_each_caller_until_its_own_end(shared):
    project, server = shared
    with server.connect(head("/shapes/count?n=4")) as connection:
        assert server.get("/shapes/count?n=1").text == "0"
        with begin_reply(connection) as long:
            assert long.read(2) == b"01"
            project.write("count", "")
            assert long.read() == b"23"


def test_max_concurrent_batches_and_a_caller_who_leaves(shared):
    project, server = shared
    with server.connect(head("/shapes/two?gate=a")):
        wait_for(lambda: entered(project, "a"))
        second = server.later("GET", "/shapes/two?gate=b")
        wait_for(lambda: entered(project, "b"))
        with server.connect(head("/shapes/two?gate=left")):
            server.wait_for_counts(running=3)
    # The one who only waited frees its slot at once; the other, when its batch ends.
    server.wait_for_counts(running=1)
    wait_for(lambda: server.deployment()["replicas"][0]["running"] == 2)
    project.write("a", "")
    wait_for(lambda: server.deployment()["replicas"][0]["running"] == 1)
    project.write("b", "")
    assert second.result().json() == "b"
    assert not entered(project, "left")


@pytest.mark.parametrize("kind", ["blocking", "threaded"])
def test_what_waits_goes_in_one_batch_to_the_first_replica_that_is_free(shared, kind):
    project, server = shared
    project.write(f"{kind}-rest", "")
    slow = server.later("GET", f"/pair?gate={kind}-slow")
    wait_for(lambda: entered(project, f"{kind}-slow"))
    quick = server.later("GET", f"/pair?gate={kind}-quick")
    (pid,) = wait_for(lambda: entered(project, f"{kind}-quick"))
    rest = [server.later("GET", f"/pair?gate={kind}-rest") for _ in range(5)]
    wait_for(lambda: server.deployment(1)["waiting"] == 5)
    project.write(f"{kind}-quick", "")
    assert [future.result().json() for future in [quick, *rest]] == [[pid, 1]] + [[pid, 5]] * 5
    project.write(f"{kind}-slow", "")
    assert slow.result().json()[0] != pid


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ("max_batch_size=0", "max_batch_size must be a whole number of at least 1, not 0"),
        ("lambda items: items", "@serve.batch goes on an `async def` function"),
    ],
)
def test_bad_options_are_refused_at_start(project, options, said):
    project.write("main.py", f"from ray import serve\nserve.batch({options})")
    assert said in project.refuse("main:app")
