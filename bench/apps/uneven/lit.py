import litserve

from bench.apps.uneven.work import REPLICAS, work


class Uneven(litserve.LitAPI):
    def predict(self, body: dict[str, float]) -> dict[str, float]:
        return work(body["seconds"])


app = litserve.LitServer(Uneven(api_path="/"), accelerator="cpu", workers_per_device=REPLICAS)
