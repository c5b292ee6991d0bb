"""A Serve app whose answers come from a second deployment. Its paths are those of front.py."""

import effects
from answers import content
from ray import serve
from ray.serve import metrics
from starlette.responses import Response, StreamingResponse

OPTIONS = {"ray_actor_options": {"num_cpus": 0}, "graceful_shutdown_timeout_s": 20}


@serve.deployment(num_replicas=2, max_ongoing_requests=16, **OPTIONS)
class Callee:
    def __init__(self):
        self.batches = metrics.Counter("batches")

    def reconfigure(self, config):
        pass

    async def call(self, number, size):
        return content(number, size)

    @serve.batch(max_batch_size=4, batch_wait_timeout_s=0.002)
    async def batch(self, numbers, sizes):
        self.batches.inc()
        return list(map(content, numbers, sizes))

    async def relay(self, number, size, pieces):
        for _ in range(pieces):
            yield content(number, size)


@serve.deployment(max_ongoing_requests=64, **OPTIONS)
class Caller:
    def __init__(self, callee, is_broken):
        if is_broken:
            raise RuntimeError("this version is broken on purpose")
        self.callee = callee

    async def __call__(self, request):
        kind, *numbers = request.scope["path"].split("/")[-4:]
        number, size, pieces = map(int, numbers)
        effects.note_run(number)
        if kind == "pool":
            effects.work_in_pool(number)
            return Response(content(number, size))
        if kind == "relay":
            items = self.callee.options(stream=True).relay.remote(number, size, pieces)
            return StreamingResponse(items)
        return Response(await getattr(self.callee, kind).remote(number, size))


def build(arguments):
    return Caller.bind(Callee.bind(), "broken" in arguments)
