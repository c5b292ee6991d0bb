import os

import litserve


class Echo(litserve.LitAPI):
    def predict(self, body: dict[str, str]) -> dict[str, str]:
        return body


app = litserve.LitServer(
    Echo(api_path="/"), accelerator="cpu", fast_queue="BENCH_FAST_QUEUE" in os.environ
)
