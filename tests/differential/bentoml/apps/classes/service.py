"""The class API."""

import asyncio
import os
import time
from collections.abc import AsyncGenerator, Generator
from http import HTTPStatus
from pathlib import Path
from typing import Annotated

import bentoml
import numpy
import pandas
import prometheus_client
import pydantic
from bentoml import exceptions
from bentoml.validators import ContentType, DType, Shape
from fastapi import FastAPI
from PIL import Image
from starlette.responses import Response

with bentoml.importing():
    import colorsys  # noqa: F401

api = FastAPI()
greetings = prometheus_client.Counter("greetings", "Greetings", ["name"])


class Point(pydantic.BaseModel):
    x: int
    y: int = 0


class Forbidden(exceptions.BentoMLException):
    error_code = HTTPStatus.FORBIDDEN


def error(kind):
    return {**vars(exceptions), "Forbidden": Forbidden}.get(kind, ValueError)("on purpose")


@bentoml.service(envs=[{"name": "ONLY_BACK", "value": "back"}])
class Back:
    ready = True

    def __is_ready__(self):
        return self.ready

    @bentoml.api
    def set_ready(self, ready: bool) -> bool:
        self.ready = ready
        return ready

    @bentoml.api(batchable=True, max_batch_size=4)
    def double(self, rows: numpy.ndarray) -> numpy.ndarray:
        rows *= 2
        return rows

    @bentoml.api
    async def move(self, point: Point, by: int = 1) -> Point:
        return Point(x=point.x + by, y=point.y)

    @bentoml.api
    def env(self) -> list:
        return [os.environ.get(name) for name in ("ONLY_BACK", "FOR_ALL")]

    @bentoml.api
    def shout(self, file: Path, ctx: bentoml.Context) -> Path:
        out = Path(ctx.temp_dir, "loud.txt")
        out.write_text(file.read_text().upper())
        return out

    @bentoml.api
    def name(self) -> str:
        return bentoml.server_context.service_name

    @bentoml.api
    def words(self, text: str) -> Generator[str, None, None]:
        yield from text.split()

    @bentoml.api
    def fail(self, kind: str) -> int:
        raise error(kind)

    @bentoml.task
    def square(self, number: int) -> int:
        return number**2


@bentoml.asgi_app(api, path="/api")
@bentoml.service(
    resources={"cpu": "2", "memory": "1Gi"},
    envs=[{"name": "FOR_ALL", "value": "all"}],
    labels={"team": "tests"},
    image=bentoml.images.Image(python_version="3.11").python_packages("numpy"),
    http={"cors": {"enabled": True, "access_control_allow_origins": ["https://a.example"]}},
)
class Front:
    """A service with a bit of everything."""

    back = bentoml.depends(Back)

    def __init__(self):
        self.events = ["constructed"]
        self.running = 0

    @bentoml.on_deployment
    def deploy():
        with open("deployed", "a") as file:
            file.write("once ")

    @bentoml.on_startup
    async def start(self):
        self.events.append("started")

    @api.get("/events")
    def show_events(self):
        same = bentoml.get_current_service() is self
        index = bentoml.server_context.worker_index
        return [self.events, Path("deployed").read_text(), same, index, Path.cwd().name]

    @bentoml.api(route="/v1/greet")
    def greet(self, name: str, times: int = pydantic.Field(1, gt=0)) -> str:
        greetings.labels(name).inc()
        return f"hi {name}" * times

    @bentoml.api
    def untyped(self, value):
        return value

    @bentoml.api
    def whole(self, point: Point, /) -> Point:
        return point

    @bentoml.api(input_spec=Point)
    def spread(self, **fields) -> dict:
        return fields

    @bentoml.api
    def wrong_type(self) -> int:
        return "not a number"

    @bentoml.api
    def fail(self, kind: str) -> int:
        raise error(kind)

    @bentoml.api
    def reshape(
        self, rows: Annotated[numpy.ndarray, Shape((2, 2)), DType("int32")]
    ) -> numpy.ndarray:
        return rows

    @bentoml.api
    def frame(self, table: pandas.DataFrame) -> pandas.DataFrame:
        return table * 2

    @bentoml.api
    def upload(self, file: Annotated[Path, ContentType("text/*")], note: dict) -> list:
        return [file.suffix, file.read_text(), note]

    @bentoml.api
    def thumbnail(self, file: Image.Image) -> Image.Image:
        return file.resize((1, 1))

    @bentoml.api
    def raw(self):
        return Response(b"raw", 202, media_type="text/x-raw")

    @bentoml.api
    def context(self, ctx: bentoml.Context) -> bool:
        ctx.response.status_code = 201
        ctx.response.headers["X-Mine"] = ctx.request.headers["X-Yours"]
        ctx.response.set_cookie("flavour", "oat")
        return os.path.isdir(ctx.temp_dir)

    @bentoml.api
    async def points(self, count: int) -> AsyncGenerator[Point, None]:
        for x in range(count):
            yield Point(x=x)
            await asyncio.sleep(0.05)  # The client takes each chunk for an item.

    @bentoml.api
    def broken(self, after: int) -> Generator[str, None, None]:
        yield from "abc"[:after]
        raise exceptions.BadInput("broke")

    @bentoml.api
    def overlap(self) -> int:
        self.running += 1
        time.sleep(0.05)
        self.running -= 1
        return self.running

    @bentoml.api(batchable=True, max_batch_size=3)
    async def lengths(self, texts: list[str]) -> list[int]:
        return [len(text) for text in texts]

    @bentoml.api
    async def via_self(self) -> list:
        return [await self.lengths(["abc"]), await self.lengths.local(["ab"])]

    @bentoml.task
    def job(self, seconds: float) -> dict:
        time.sleep(seconds)
        return {"slept": seconds}

    @bentoml.api
    def back_sync(self) -> list:
        moved = self.back.to_sync.move(Point(x=1), by=2)
        doubled = self.back.double(numpy.arange(10))
        kinds = [type(each).__name__ for each in (moved, doubled)]
        return [kinds, moved.x, doubled.tolist(), self.back.env(), self.back.name()]

    @bentoml.api
    async def back_async(self) -> list:
        words = [word async for word in self.back.to_async.words("a")]
        return [(await self.back.move({"x": "4"})).x, await self.back.to_async.name(), words]

    @bentoml.api
    def back_file(self, file: Path) -> Annotated[Path, ContentType("text/plain")]:
        return self.back.shout(file)

    @bentoml.api
    def back_fails(self, kind: str) -> int:
        return self.back.fail(kind) if kind != "argument" else self.back.fail(None)

    @bentoml.api
    def back_task(self) -> list:
        task = self.back.square.submit(7)
        while (status := task.get_status().value) == "in_progress":
            time.sleep(0.02)
        return [status, task.get()]

    @bentoml.api
    def back_ready(self, ready: bool) -> bool:
        return self.back.set_ready(ready)
