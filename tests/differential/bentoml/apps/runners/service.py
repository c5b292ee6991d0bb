"""The runners API, in words that BentoML 1.1 and its later `legacy` module both take."""

import asyncio
import io
import os
from pathlib import Path

import bentoml
import numpy
import pydantic
from bentoml import exceptions
from bentoml.io import JSON, File, Image, Multipart, NumpyNdarray, PandasDataFrame, Text
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route

try:
    from bentoml.legacy import Runnable, Runner, Service
except ImportError:
    from bentoml import Runnable, Runner, Service


class Model(Runnable):
    SUPPORTED_RESOURCES = ("nvidia.com/gpu", "cpu")
    SUPPORTS_CPU_MULTI_THREADING = True

    def __init__(self, factor):
        self.factor = factor

    @Runnable.method(batchable=True, batch_dim=0)
    def scale(self, rows):
        return rows * self.factor

    @Runnable.method(batchable=True, batch_dim=(1, 0))
    def add_columns(self, left, right):
        return (left + right).T, left.sum(axis=0)

    @Runnable.method
    def echo(self, *args, **kwargs):
        return [args, kwargs]

    @Runnable.method
    def where(self, _):
        names = "OMP_NUM_THREADS", "BENTOML_NUM_THREAD"
        return {"pid": os.getpid(), "env": [os.environ[name] for name in names]}

    @Runnable.method
    def own_loop(self, _):
        return asyncio.run(asyncio.sleep(0, "ran"))

    @Runnable.method
    async def spell(self, word):
        for letter in word:
            yield letter


def fail(_, kind):
    raise getattr(exceptions, kind, ValueError)("from the runner")


# A method for each, since an early exception can leave BentoML's queue for it stuck.
for name in "BadInput", "NotFound", "ServiceUnavailable", "InternalServerError", "ValueError":
    Model.add_method(fail, name)


class Upper(Runnable):
    SUPPORTED_RESOURCES = ("cpu",)
    SUPPORTS_CPU_MULTI_THREADING = False

    @Runnable.method
    def __call__(self, text):
        return text.upper(), os.getpid()


def negate(rows):
    return [-row for row in rows]


try:
    stored = bentoml.models.get("negate:latest")
except exceptions.NotFound:
    signatures = {"__call__": {"batchable": True}}
    stored = bentoml.picklable_model.save_model("negate", negate, signatures=signatures)

model = Runner(Model, name="model", runnable_init_params={"factor": 3})
embedded = Runner(Upper, embedded=True)
from_store = stored.to_runner()
svc = Service("runners", runners=[model, embedded, from_store])


class Patient(pydantic.BaseModel):
    age: int


@svc.on_deployment
def deploy():
    with open("deployed", "a") as file:
        file.write("once ")


@svc.on_startup
def start(context):
    context.state["started"] = True


@svc.api(input=NumpyNdarray(dtype="int64"), output=NumpyNdarray())
def scale(rows):
    return model.scale.run(rows)


@svc.api(input=NumpyNdarray(shape=(2,), enforce_shape=True), output=NumpyNdarray())
async def pair(rows):
    return rows


@svc.api(input=JSON(), output=JSON())
async def columns(body):
    return list(await model.add_columns.async_run(numpy.array(body), right=numpy.array(body)))


@svc.api(input=JSON(), output=JSON(), route="v2/echo")
async def echo(body):
    return await model.echo.async_run(body, 2, key=True)


@svc.api(input=JSON(), output=JSON())
def stored_model(rows):
    return from_store.run(rows)


@svc.api(input=Text(), output=JSON())
async def places(text):
    upper, pid = await embedded.async_run(text)
    where = await model.where.async_run(text)
    return [upper, pid == os.getpid(), where["pid"] == os.getpid(), where["env"]]


@svc.api(input=Text(), output=Text())
async def own_loop(text):
    return await model.own_loop.async_run(text)


@svc.api(input=Text(), output=Text(content_type="text/event-stream"))
async def spell(word):
    return model.spell.async_stream(word)


@svc.api(input=Text(), output=Text())
async def runner_fails(kind):
    await getattr(model, kind).async_run(kind)


@svc.api(input=Text(), output=Text())
def fails(kind):
    raise getattr(exceptions, kind, ValueError)("from the API")


@svc.api(input=JSON(pydantic_model=Patient), output=JSON())
def patient(body):
    return body if body.age else None


@svc.api(input=Text(), output=JSON())
def context(_, ctx):
    ctx.response.status_code = 201
    ctx.response.headers["X-Mine"] = ctx.request.headers["X-Yours"]
    return [ctx.state["started"], Path("deployed").read_text(), Path.cwd().name]


@svc.api(input=File(), output=File())
def reverse(file):
    return io.BytesIO(file.read()[::-1])


@svc.api(input=Image(), output=JSON())
def measure(image):
    return image.size


@svc.api(input=Multipart(note=Text(), file=File()), output=JSON())
def parts(note, file):
    return [note, len(file.read())]


@svc.api(input=PandasDataFrame(), output=PandasDataFrame())
def frame(table):
    return model.scale.run(table)


class Stamp:
    def __init__(self, app, value):
        self.app, self.value = app, value

    async def __call__(self, scope, receive, send):
        async def stamped(message):
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-stamp", self.value)]
            await send(message)

        await self.app(scope, receive, stamped)


def wsgi(environ, start_response):
    start_response("200 OK", [("Content-Type", "text/plain")])
    return [environ["PATH_INFO"].encode()]


svc.add_asgi_middleware(Stamp, value=b"stamped")
svc.mount_asgi_app(Starlette(routes=[Route("/hi", lambda _: PlainTextResponse("hi"))]), "/asgi")
svc.mount_wsgi_app(wsgi, "/wsgi")
