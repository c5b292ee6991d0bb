"""A Serve app that needs a whole GPU, so that several of them take turns."""

import time

import effects
from answers import content
from ray import serve
from starlette.responses import Response


@serve.deployment(ray_actor_options={"num_cpus": 0, "num_gpus": 1})
class Model:
    def __init__(self, load_s, is_broken):
        import toy_gpu

        if is_broken:
            raise RuntimeError("this version is broken on purpose")
        time.sleep(load_s)
        toy_gpu.load_weights(20)
        self.gpu = toy_gpu

    async def __call__(self, request):
        number, size, _ = map(int, request.scope["path"].split("/")[-3:])
        self.gpu.run_kernel(0)
        return Response(content(number, size), headers={"x-state": effects.state()})


def build(arguments):
    model = Model
    if "fixed" not in arguments:
        model = Model.options(autoscaling_config={"min_replicas": 0, "max_replicas": 1})
    return model.bind(float(arguments["load_s"]), "broken" in arguments)
