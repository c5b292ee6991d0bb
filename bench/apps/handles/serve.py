import statistics
import time
from typing import Any

import numpy
from ray import serve
from starlette.requests import Request


@serve.deployment(ray_actor_options={"num_cpus": 0})
class Mirror:
    async def __call__(self, value: Any) -> Any:
        return value


@serve.deployment(ray_actor_options={"num_cpus": 0})
class Timer:
    def __init__(self, mirror: Any) -> None:
        self.mirror = mirror

    async def __call__(self, request: Request) -> float:
        """The median round trip, in milliseconds."""
        asked = await request.json()
        value = numpy.ones(asked["bytes"], dtype="uint8") if asked["bytes"] else 1
        times = []
        for _ in range(asked["calls"]):
            began = time.perf_counter()
            answer = await self.mirror.remote(value)
            times.append(time.perf_counter() - began)
        assert numpy.array_equal(answer, value)
        return statistics.median(times) * 1000


app = Timer.bind(Mirror.bind())
