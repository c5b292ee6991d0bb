import os
import time

from ray import serve
from starlette.requests import Request

from bench.apps.seats import LOAD_S


@serve.deployment(
    ray_actor_options={"num_gpus": 0.5, "num_cpus": 0},
    autoscaling_config={"min_replicas": 0, "max_replicas": 2},
)
class Model:
    def __init__(self) -> None:
        import toy_gpu  # It loads the driver, which a template must not.

        time.sleep(LOAD_S)
        toy_gpu.load_weights(1000)
        self.run_kernel = toy_gpu.run_kernel

    async def __call__(self, request: Request) -> int:
        self.run_kernel(0.1)
        return os.getpid()


app = Model.bind()
