"""`@serve.ingress`: FastAPI routes that are methods, and other ASGI apps."""

import json
import re

import pytest
from harness import Project

APP = """
    from __future__ import annotations

    import contextlib, functools
    from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request
    from pydantic import BaseModel
    from ray import serve

    events = []

    @contextlib.asynccontextmanager
    async def lifespan(app):
        events.append("lifespan")
        yield {"pool": "open"}

    app = FastAPI(lifespan=lifespan)
    inner, outer, mounted = APIRouter(), APIRouter(), FastAPI()

    @app.middleware("http")
    async def stamp(request, call_next):
        response = await call_next(request)
        response.headers["X-Stamp"] = "stamped"
        return response

    class Point(BaseModel):
        x: int

    def doubled(n: int = 1):
        return 2 * n

    def guard(request: Request):
        if "key" not in request.query_params:
            raise HTTPException(401)

    def wrapped(function):
        return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))

    def by_keyword(function):
        @functools.wraps(function)
        async def wrapper(**kwargs):
            return await function(**kwargs)

        return wrapper

    @app.get("/free")
    def free(request: Request):
        return [events, request.state.pool]

    class Base:
        def __init__(self, name):
            self.name = name
            events.append("init")

        @app.get("/name")
        def get_name(self):
            return self.name

    @serve.deployment
    @serve.ingress(app)
    class Shop(Base):
        @app.post("/points/{shift}", status_code=201)
        async def add(self, shift: int, point: Point, n: int = Depends(doubled)) -> Point:
            return {"x": point.x + shift + n, "private": self.name}

        @app.get("/same")
        def same(self):
            return "shop"

        @app.get("/twice")
        def same(self):
            return "twice"

        @wrapped
        @app.get("/wrapped")
        def under_a_decorator(self):
            return self.name

        @app.get("/limited")
        @app.get("/limited/too")
        @by_keyword
        async def limited(self, request: Request):
            return self.name

        @app.get("/cached")
        @functools.cache
        def cached(self):
            return self.name

        @inner.get("/deep")
        def deep(self):
            return self.name

        @mounted.get("/sub")
        def sub(self):
            return self.name

    outer.include_router(inner, prefix="/inner", dependencies=[Depends(guard)])
    app.include_router(outer, prefix="/outer")
    app.mount("/mounted", mounted)

    def make(word):
        @serve.deployment
        @serve.ingress(app)
        class Other(Base):
            @app.get("/same")
            def same(self):
                return word

        return Other

    First, Second = make("first"), make("second")

    def build():
        built = FastAPI()
        built.get("/")(lambda: serve.get_replica_context().servable_object.args)
        return built

    async def raw_app(scope, receive, send):
        assert scope["type"] == "http"
        await send({"type": "http.response.start", "status": 202, "headers": []})
        await send({"type": "http.response.body", "body": b"raw"})

    shop, twin, second = Shop.bind("shop"), Shop.bind("twin"), Second.bind("second")
    built = serve.deployment(serve.ingress(build)()).bind("argument")
    raw = serve.deployment(serve.ingress(raw_app)()).bind()
    app = None
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Project(tmp_path_factory.mktemp("ingress")) as project:
        project.write("main.py", APP)
        apps = [
            {"name": name, "route_prefix": f"/{name}", "import_path": f"main:{name}"}
            for name in ("shop", "twin", "second", "built", "raw")
        ]
        project.write("serve.json", json.dumps({"applications": apps}))
        yield project.serve("serve.json")


def test_a_method_keeps_all_that_fastapi_does_for_a_route(server):
    reply = server.post("/shop/points/10?n=100", {"x": 1})
    assert (reply.status, reply.json(), reply.headers["X-Stamp"]) == (201, {"x": 211}, "stamped")
    assert server.post("/shop/points/10", {"x": "one"}).status == 422


@pytest.mark.parametrize(
    "path",
    [
        "/name",
        "/wrapped",
        "/limited",
        "/limited/too",
        "/cached",
        "/outer/inner/deep?key",
        "/mounted/sub",
    ],
)
def test_self_is_the_replica_wherever_the_route_is(server, path):
    assert server.get(f"/shop{path}").json() == "shop"
    assert server.get(f"/twin{path}").json() == "twin"


def test_an_included_router_keeps_its_guard(server):
    assert server.get("/shop/outer/inner/deep").status == 401


def test_methods_of_one_name_are_both_routes(server):
    assert [server.get(path).json() for path in ("/shop/same", "/shop/twice")] == ["shop", "twice"]


def test_classes_that_share_an_app_get_only_their_own_routes(server):
    assert server.get("/second/same").json() == "second"
    assert server.get("/second/name").json() == "second"
    for path in "/twice", "/wrapped", "/outer/inner/deep?key":
        assert server.get(f"/second{path}").status == 404


def test_lifespan_starts_after_the_constructor(server):
    assert server.get("/shop/free").json() == [["init", "lifespan"], "open"]


def test_docs_work_under_the_prefix_and_do_not_show_self(server):
    assert "/shop/openapi.json" in server.get("/shop/docs").text
    schema = server.get("/shop/openapi.json")
    assert "/outer/inner/deep" in schema.json()["paths"]
    assert '"self"' not in schema.text


def test_builders_and_bare_asgi_functions_are_told_apart(server):
    assert server.get("/built/").json() == ["argument"]
    assert (server.get("/raw").status, server.get("/raw").text) == (202, "raw")


def test_a_route_that_lacks_self_is_named(project):
    project.write("main.py", APP.replace("def deep(self)", "def deep()"))
    assert re.search(r"main.py:\d+: the route \S*/deep is a method", project.refuse("main:shop"))
