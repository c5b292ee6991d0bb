"""Serve apps that say which replica, instance, loop and CUDA stream their code runs with."""

import asyncio
import functools
import logging
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path

from fastapi import FastAPI
from fastapi.responses import StreamingResponse
from ray import serve

api = FastAPI()
shared_pool = ThreadPoolExecutor(1)


def rank():
    return serve.get_replica_context().rank.rank


def note(event):
    with open("journal", "a") as journal:
        journal.write(f"{rank()} {event}\n")


def here():
    frameworks = (sys.modules.get(name) for name in ("torch.cuda", "cupy"))
    return [rank(), *(each.current_stream() for each in frameworks if each)]


def decorated(method):
    @functools.wraps(method)
    def call(**arguments):
        return method(**arguments)

    return call


@serve.deployment(ray_actor_options={"num_cpus": 0}, health_check_period_s=0.05)
@serve.ingress(api)
class Model:
    def __init__(self, gpu=False):
        self.rank = rank()
        if Path(f"broken-{self.rank}").exists():
            raise ValueError("the weights are missing")
        if gpu:
            import toy_gpu

            toy_gpu.load_weights(100)
            __import__("torch.cuda"), __import__("cupy")
        logging.getLogger("ray.serve").info("rank %d", self.rank)
        note("constructed")

    def check_health(self):
        if (sick := Path(f"sick-{self.rank}-{os.getpid()}")).exists():
            raise RuntimeError(sick.name)

    def __del__(self):
        note("deleted")

    @api.get("/block")
    async def block(self, name: "str"):
        note(f"started {name}")
        while not os.path.exists(name):
            time.sleep(0.005)
        elsewhere = []
        thread = threading.Thread(target=lambda: elsewhere.append(here()))
        thread.start()
        thread.join()
        elsewhere += shared_pool.submit(here).result(), await asyncio.to_thread(here)
        loop = id(asyncio.get_running_loop())
        return {"self": self.rank, "loop": loop, "here": here(), "elsewhere": elsewhere}

    @api.get("/plain")
    def plain(self, name: str):
        note(f"started {name}")
        while not os.path.exists(name):
            time.sleep(0.005)
        return [self.rank, *here()]

    @api.get("/wrapped")
    @decorated
    def wrapped(self, name: str):
        return self.plain(name)

    @api.get("/stream")
    async def stream(self):
        return StreamingResponse(bytes([self.rank]) * 65536 for _ in range(64))


def build(arguments):
    return Model.bind(**arguments)


@asynccontextmanager
async def keeps_state(app):
    app.state.model = object()
    yield


stateful = serve.deployment(serve.ingress(FastAPI(lifespan=keeps_state))()).bind()
