"""Deployments that call each other. `Front` runs the code that a test sends it."""

import asyncio
import dataclasses
import logging
import os
import threading
import time

import numpy
import ray
from fastapi import FastAPI, HTTPException, Request
from ray import serve
from ray.serve.handle import DeploymentHandle, RayServeHandle
from starlette.responses import StreamingResponse

logger = logging.getLogger("ray.serve")


class Picky(ValueError):
    def __init__(self, *, code):
        super().__init__(f"code {code}")
        self.code = code


class Locked(KeyError):
    def __init__(self):
        super().__init__("locked")
        self.lock = threading.Lock()


ERRORS = {
    "picky": lambda: Picky(code=7),
    "locked": Locked,
    "file": lambda: FileNotFoundError(2, "gone", "weights.bin"),
    "http": lambda: HTTPException(418, "teapot"),
}


@serve.deployment(max_ongoing_requests=200)
class Worker:
    def __init__(self, amount, inner=None):
        self.amount, self.inner, self.events, self.made = amount, inner, [], 0

    def __call__(self, value, times=1):
        return value + self.amount * times

    def _who(self):
        return serve.get_replica_context().deployment

    async def run(self, function, *args):
        result = function(self, *args)
        return await result if asyncio.iscoroutine(result) else result

    def fail(self, kind):
        raise ERRORS[kind]()

    async def hang(self, tag):
        self.events.append(f"{tag} began")
        try:
            await (self.inner.hang.remote(tag) if self.inner else asyncio.Event().wait())
        finally:
            self.events.append(f"{tag} ended")

    def has(self, event):
        return event in self.events

    def count(self, limit, then=None):
        yield from range(limit)
        if then:
            self.fail(then)

    async def flood(self, tag):
        try:
            while True:
                self.made += 1
                yield numpy.full(1 << 15, self.made)
        finally:
            self.events.append(f"{tag} ended")

    async def paced(self, limit):
        """It does not end until a test has seen all of it, so none of it can be held back."""
        if self.inner:
            async for number in self.inner.options(stream=True).paced.remote(limit):
                yield number
            return
        for number in range(limit):
            yield number
            await asyncio.sleep(0.01)
        while "seen" not in self.events:
            await asyncio.sleep(0.05)

    async def log(self, number):
        await asyncio.sleep(0.01)
        logger.info("child logs %d", number)


@serve.deployment(max_ongoing_requests=1, max_queued_requests=1)
class Narrow:
    async def __call__(self, seconds):
        await asyncio.sleep(seconds)

    def die(self):
        os._exit(1)


@serve.deployment
def double(value):
    return value * 2


@serve.deployment(
    ray_actor_options={"runtime_env": {"env_vars": {"RAY_SERVE_RUN_SYNC_IN_THREADPOOL": "1"}}}
)
class Threaded:
    def __init__(self, worker):
        self.worker, self.barrier = worker, threading.Barrier(3)

    def __call__(self):
        self.barrier.wait(30)
        return self.worker.remote(1).result()

    def count(self):
        yield from self.worker.options(stream=True).count.remote(2)


@serve.deployment
class TwoAwaits:
    def __init__(self, worker):
        self.worker = worker

    async def __call__(self):
        first = await self.worker.remote(1)
        second = await self.worker.remote(first)
        return [await first, ray.get(second)]


@serve.deployment
class Annotated:
    def __init__(self, worker: RayServeHandle):
        self.old, self.new = worker, worker.options(use_new_handle_api=True)

    async def __call__(self):
        return [type(await self.old.remote(1)).__name__, await self.new.remote(1)]


@dataclasses.dataclass
class Stages:
    handles: dict
    lock: object  # It cannot be copied.


api = FastAPI()


@serve.deployment(max_ongoing_requests=200)
@serve.ingress(api)
class Front:
    async def __init__(self, stages, again):
        self.handles = {**stages.handles, "again": again[0]}
        self.at_start = await self.handles["one"].remote(41)

    @api.post("/run")
    async def run(self, request: Request):
        names = {**globals(), **self.handles, "self": self, "request": request}
        exec(await request.body(), names)
        return await names["scenario"]()

    async def fetch(self):
        """It looks like two awaits, but is today's way to get a reference that a callee returns."""
        one: DeploymentHandle = self.handles["one"]
        return await (await one.run.remote(lambda _: ray.put(5)))

    @api.get("/hello")
    def hello(self, name: str):
        return [name, self.at_start]

    @api.get("/blocking")
    def blocking(self):
        return self.handles["one"].remote(1).result(timeout_s=30)

    @api.get("/paced")
    async def paced(self, limit: int):
        numbers = self.handles["ten"].options(stream=True).paced.remote(limit)
        return StreamingResponse(f"{number}\n" async for number in numbers)

    @api.get("/log")
    async def log(self, number: int):
        await self.handles["one"].log.remote(number)
        logger.info("parent logs %d", number)


async def raised(awaitable):
    try:
        await awaitable
    except Exception as error:
        return error
    raise AssertionError("it raised nothing")


async def until(handle, event):
    deadline = time.monotonic() + 30
    while not await handle.has.remote(event):
        assert time.monotonic() < deadline, event
        await asyncio.sleep(0.01)
    return True


one = Worker.bind(1)
handles = {
    "one": one,
    "ten": Worker.bind(10, inner=one),
    "narrow": Narrow.bind(),
    "double": double.bind(),
    "threaded": Threaded.bind(one),
    "two_awaits": TwoAwaits.bind(one),
    "annotated": Annotated.bind(one),
}
app = Front.bind(Stages(handles, threading.Lock()), again=(one,))
other = Worker.bind(100)
