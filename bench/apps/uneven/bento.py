import bentoml

from bench.apps.uneven.work import REPLICAS, work


@bentoml.service(workers=REPLICAS, logging={"access": {"enabled": False}})
class App:
    @bentoml.api(route="/")
    def run(self, seconds: float) -> dict[str, float]:
        return work(seconds)
