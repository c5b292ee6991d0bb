"""What a Serve deployment with no ingress is given, and what becomes of what it returns."""

import json

import pytest
from harness import Project

APP = """
    import asyncio, collections, dataclasses, datetime, decimal, enum, functools, pathlib, uuid
    import numpy, pandas, pydantic
    from ray import serve
    from starlette.exceptions import HTTPException
    from starlette.responses import Response, StreamingResponse

    class Model(pydantic.BaseModel):
        user_id: int = pydantic.Field(alias="userId")
        day: datetime.date

    @dataclasses.dataclass
    class Record:
        scores: numpy.ndarray

    class Thing:
        def __init__(self):
            self.a, self._sa_instance_state = 1, InstanceState()

    class InstanceState:
        __module__ = "sqlalchemy.orm.state"

    Colour = enum.Enum("Colour", {"RED": "red"})

    async def tokens():
        yield "a"
        yield {"b": 1}

    def throw(error):
        raise error

    @serve.deployment
    async def evaluate(request):
        return eval(await request.body())

    @serve.deployment
    class Mirror:
        async def __call__(self, request):
            return [request.method, request.url.path, request.scope["root_path"]]

    @serve.deployment
    class NoArgument:
        def __call__(self):
            return "none taken"

    def hide_async(function):
        return functools.wraps(function)(lambda *args: function(*args))

    @serve.deployment
    class Decorated:
        @hide_async
        async def __call__(self, request):
            return await request.body()

    values, mirror = evaluate.bind(), Mirror.bind()
    bare, decorated = NoArgument.bind(), Decorated.bind()
"""
TEXT, BYTES, JSON = "text/plain; charset=utf-8", "text/plain", "application/json"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Project(tmp_path_factory.mktemp("replies")) as project:
        project.write("main.py", APP)
        apps = [
            {"name": name, "route_prefix": f"/{name}", "import_path": f"main:{name}"}
            for name in ("values", "mirror", "bare", "decorated")
        ]
        project.write("serve.json", json.dumps({"applications": apps}))
        yield project.serve("serve.json")


@pytest.mark.parametrize(
    ("value", "kind", "body"),
    [
        ("'héllo'", TEXT, "héllo"),
        ("b'raw'", BYTES, "raw"),
        ("bytearray(b'raw')", BYTES, "raw"),
        ("None", BYTES, ""),
        ("True", JSON, "true"),
        ("{'é': [1, None, float('nan')]}", JSON, r'{"\u00e9":[1,null,NaN]}'),
        ("('gone', 404)", JSON, '["gone",404]'),
        ("[{1}, collections.deque([2]), b'3']", JSON, '[[1],[2],"3"]'),
        ("numpy.float32(0.1)", JSON, "0.10000000149011612"),
        ("{'a': [numpy.eye(1, dtype=int), numpy.bool_(1)]}", JSON, '{"a":[[[1]],true]}'),
        ("{'a': (n for n in [1]), numpy.int64(2): Colour.RED}", JSON, '{"a":[1],"2":"red"}'),
        ("Model(userId=1, day='2020-01-02')", JSON, '{"userId":1,"day":"2020-01-02"}'),
        ("[pydantic.SecretStr('hunter2')]", JSON, '["**********"]'),
        ("Record(numpy.arange(2))", JSON, '{"scores":[0,1]}'),
        ("Thing()", JSON, '{"a":1}'),
        ("vars(Thing())", JSON, '{"a":1}'),
        ("datetime.datetime(2020, 1, 2, 3)", JSON, '"2020-01-02T03:00:00"'),
        ("[datetime.timedelta(minutes=1), decimal.Decimal('1.5')]", JSON, "[60.0,1.5]"),
        (
            "[pathlib.Path('/a'), uuid.UUID(int=0)]",
            JSON,
            '["/a","00000000-0000-0000-0000-000000000000"]',
        ),
        ("ValueError('why')", JSON, '"why"'),
        ("pandas.DataFrame({'a': [1, 2]})", JSON, '[{"a":1},{"a":2}]'),
        ("pandas.Series([5], index=['x'])", JSON, '{"x":5}'),
        ("Response('<p>', media_type='text/html')", "text/html; charset=utf-8", "<p>"),
    ],
)
def test_a_value_is_encoded_as_ray_does(server, value, kind, body):
    reply = server.post("/values", value.encode())
    assert (reply.status, reply.headers["Content-Type"], reply.text) == (200, kind, body)
    assert reply.headers["Content-Length"] == str(len(reply.body))


@pytest.mark.parametrize(
    ("value", "body"),
    [
        ("StreamingResponse(iter('abc'))", "abc"),
        ("(letter for letter in 'abc')", "abc"),
        ("tokens()", 'a{"b":1}\n'),
    ],
)
def test_generators_are_streamed(server, value, body):
    reply = server.post("/values", value)
    assert (reply.headers["Transfer-Encoding"], reply.text) == ("chunked", body)


@pytest.mark.parametrize(
    ("value", "logged"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("throw(HTTPException(403, 'private'))", "HTTPException"),
        ("{'image': bytes([255])}", "can't decode byte 0xff"),
        ("[1j]", "failed: a handler's complex cannot be sent as JSON"),
        ("{'body': request.body()}", "coroutine cannot be sent as JSON. Await it"),
    ],
)
def test_a_failure_is_logged_and_tells_the_client_nothing(server, value, logged):
    reply = server.post("/values", value)
    assert (reply.status, reply.text) == (500, "Internal Server Error")
    server.wait_for_log(logged)


def test_every_method_and_sub_path_reaches_the_handler(server):
    assert server.request("PATCH", "/mirror/a%20b").json() == ["PATCH", "/mirror/a b", "/mirror"]


def test_a_handler_may_take_no_request_or_hide_that_it_is_async(server):
    assert server.get("/bare").text == "none taken"
    assert server.post("/decorated", b"awaited").text == "awaited"
