"""A Serve deployment that spends its time as each request's query says."""

import asyncio
import time

from ray import serve
from starlette.responses import StreamingResponse


@serve.deployment(ray_actor_options={"num_cpus": 0}, max_ongoing_requests=8)
class Patient:
    def __init__(self, mebibytes=0):
        self.kept = []
        if mebibytes:
            import toy_gpu

            self.gpu = toy_gpu
            toy_gpu.load_weights(mebibytes)

    async def __call__(self, request):
        query = {key: float(value) for key, value in request.query_params.items()}
        until = time.thread_time() + query.get("cpu", 0)
        while time.thread_time() < until:
            pass
        if "gpu" in query:
            self.gpu.run_kernel(query["gpu"])
        if "leak" in query and len(self.kept) < query["leak"]:
            self.kept.append(b"l" * (1 << 20))
        if "batch" in query:
            await self.together(query["batch"])
        if "await" in query:
            await asyncio.sleep(query["await"])
        if "thread" in query:
            await asyncio.to_thread(time.sleep, query["thread"])
        time.sleep(query.get("block", 0))  # The line that blocks.
        if "stream" in query:
            return StreamingResponse(b"s" * 100_000 for _ in range(int(query["stream"] / 100_000)))
        return b"r" * int(query.get("reply", 1))

    @serve.batch(max_batch_size=4, batch_wait_timeout_s=0.01)
    async def together(self, seconds):
        time.sleep(max(seconds))
        return seconds


def build(arguments):
    return Patient.bind(**arguments)
