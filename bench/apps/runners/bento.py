from bentoml.io import JSON
from bentoml.legacy import Runnable, Runner, Service

from bench.apps.uneven.work import work


class Model(Runnable):
    SUPPORTED_RESOURCES = ("cpu",)
    SUPPORTS_CPU_MULTI_THREADING = True

    @Runnable.method
    def work(self, seconds: float) -> dict[str, float]:
        return work(seconds)


runner = Runner(Model, name="model")
App = Service("uneven", runners=[runner])


@App.api(input=JSON(), output=JSON(), route="/")
async def run(body: dict[str, float]) -> object:
    return await runner.work.async_run(body["seconds"])
