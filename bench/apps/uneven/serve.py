from ray import serve
from starlette.requests import Request

from bench.apps.uneven.work import REPLICAS, work


# Ray would not start more replicas than there are cores, at its default of one core each.
@serve.deployment(num_replicas=REPLICAS, ray_actor_options={"num_cpus": 0})
class Uneven:
    async def __call__(self, request: Request) -> dict[str, float]:
        return work((await request.json())["seconds"])


app = Uneven.bind()
