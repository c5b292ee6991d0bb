"""Deployments with no ingress: what they may return, what they are given, and how they live."""

import asyncio
import dataclasses
import datetime
import decimal
import enum
import logging
import os
import pathlib
import threading
import time
import uuid

import numpy
import pandas
import pydantic
import ray
from probes import attempt
from ray import serve
from starlette import responses
from starlette.exceptions import HTTPException

AT_IMPORT = os.environ.get("FROM_APP")


class Point(pydantic.BaseModel):
    x: int
    tags: list[str] = []


@dataclasses.dataclass
class Box:
    width: float
    corner: Point


class Thing:
    def __init__(self):
        self.name = "thing"


class Colour(enum.Enum):
    RED = "red"


def fail(error):
    raise error


def broken_stream():
    yield "first"
    raise ValueError("no second")


VALUES = {
    "text": lambda: 'café "quoted"',
    "empty text": lambda: "",
    "bytes": lambda: b"\x00\xffraw",
    "bytearray": lambda: bytearray(b"array"),
    "none": lambda: None,
    "int": lambda: 7,
    "float": lambda: 0.25,
    "bool": lambda: True,
    "dict": lambda: {"é": [1, None], 2: {"nested": False}},
    "nan": lambda: [float("nan"), float("-inf")],
    "tuple": lambda: ("body", 404),
    "set": lambda: {3},
    "array": lambda: numpy.arange(4).reshape(2, 2),
    "float32": lambda: {"deep": [numpy.float32(0.1), numpy.array([0.1], dtype="float32")]},
    "numpy int": lambda: numpy.int64(5),
    "pydantic": lambda: Point(x=1, tags=["a"]),
    "dataclass": lambda: Box(1.5, Point(x=2)),
    "object": Thing,
    "datetime": lambda: [datetime.datetime(2020, 1, 2, 3, 4), datetime.timedelta(minutes=1)],
    "other scalars": lambda: [
        uuid.UUID(int=1),
        decimal.Decimal("1.5"),
        pathlib.Path("/a"),
        Colour.RED,
    ],
    "exception": lambda: ValueError("a message"),
    "frame": lambda: pandas.DataFrame({"a": [1, 2], "b": ["x", "y"]}),
    "series": lambda: pandas.Series([1.5, 2.5], index=["p", "q"]),
    "bytes in a dict": lambda: {"data": "é".encode()},
    "binary in a dict": lambda: {"data": b"\xff"},
    "response": lambda: responses.Response("tea", 418, {"x-pot": "1"}, "text/x-tea"),
    "json response": lambda: responses.JSONResponse({"é": 1}, 201),
    "redirect": lambda: responses.RedirectResponse("/elsewhere"),
    "stream": lambda: responses.StreamingResponse(iter("abc"), media_type="text/event-stream"),
    "broken stream": lambda: responses.StreamingResponse(broken_stream()),
    "generator": lambda: (letter for letter in "abc"),
    "raise": lambda: fail(KeyError("secret")),
    "http exception": lambda: fail(HTTPException(404, "not here")),
}


@serve.deployment
def returns(request):
    return VALUES[request.query_params["kind"]]()


@serve.deployment
async def mirror(request):
    scope = request.scope
    return {
        "method": request.method,
        "path": scope["path"],
        "root_path": scope["root_path"],
        "raw_path": scope["raw_path"].decode(),
        "url": [request.url.scheme, request.url.path, request.url.query],
        "query": request.query_params.multi_items(),
        "cookies": request.cookies,
        "client": request.client.host,
        "body": (await request.body()).decode(),
        "request id": request.headers["x-request-id"],
    }


@serve.deployment(ray_actor_options={"num_cpus": 0}, user_config={"from": "code"})
class Life:
    async def __init__(self, greeting):
        self.greeting, self.steps = greeting, ["__init__"]
        self.loop = asyncio.get_running_loop()
        self.running = self.most_running = 0

    def reconfigure(self, config):
        self.steps.append(["reconfigure", config])

    def check_health(self):
        if "check_health" not in self.steps:
            self.steps.append("check_health")

    def __call__(self, request):
        return getattr(self, request.query_params["ask"])()

    def order(self):
        return [self.greeting, self.steps, self.loop is asyncio.get_running_loop()]

    def overlap(self):
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        time.sleep(0.05)
        self.running -= 1
        return self.most_running

    def thread(self):
        return threading.current_thread() is threading.main_thread()

    def environment(self):
        names = "FROM_APP", "FROM_DEPLOYMENT", "FROM_BOTH", "OMP_NUM_THREADS"
        return [AT_IMPORT, *map(os.environ.get, names), os.environ.get("CUDA_VISIBLE_DEVICES", "")]

    def context(self):
        context = serve.get_replica_context()
        return {
            "names": [context.app_name, context.deployment, context.replica_id.deployment_id.name],
            "tag": context.replica_tag == context.replica_id.unique_id,
            "servable": context.servable_object is self,
            "rank": [context.rank.rank, context.world_size],
        }

    def core(self):
        context = ray.get_runtime_context()
        ready, rest = ray.wait([ray.put(1), ray.put(2)], num_returns=1)
        return {
            "initialized": ray.is_initialized(),
            "get": [ray.get(ray.put({"a": 1})), ray.get([ray.put(1), ray.put(2)])],
            "get a value": attempt(ray.get, 5),
            "wait": [len(ready), len(rest)],
            "gpus": ray.get_gpu_ids(),
            "ids": [len(context.get_node_id()), len(context.get_actor_id())],
            "resources": ["CPU" in ray.cluster_resources(), "memory" in ray.available_resources()],
        }

    def logger(self):
        return logging.getLogger("ray.serve").getEffectiveLevel()


class Arguments(pydantic.BaseModel):
    greeting: str
    times: int = 1


def build_life(arguments: Arguments):
    return Life.bind(arguments.greeting * arguments.times)


returns_app, mirror_app = returns.bind(), mirror.bind()
