import os
from typing import Any

from ray import serve
from starlette.requests import Request

from bench.apps.stock import work


@serve.deployment(max_ongoing_requests=64, ray_actor_options={"num_cpus": os.cpu_count()})
class Model:
    def __init__(self) -> None:
        self.answer = work.load()

    @serve.batch(max_batch_size=32, batch_wait_timeout_s=0.005)
    async def batched(self, texts: list[str]) -> list[Any]:
        return self.answer(texts)

    async def __call__(self, request: Request) -> Any:
        return await self.batched((await request.json())["inputs"])


app = Model.bind()
