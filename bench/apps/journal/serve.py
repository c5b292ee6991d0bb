import os
import time

from ray import serve
from starlette.requests import Request


@serve.deployment(ray_actor_options={"num_cpus": 0})
class Journal:
    async def __call__(self, request: Request) -> str:
        with open(os.environ["JOURNAL"], "a") as journal:
            journal.write(request.query_params["name"] + "\n")
        time.sleep(0.05)
        return "done"


app = Journal.bind()
