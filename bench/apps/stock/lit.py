from typing import Any

import litserve

from bench.apps.stock import work


class Model(litserve.LitAPI):
    def setup(self, device: str) -> None:
        self.answer = work.load()

    def decode_request(self, request: dict[str, str]) -> str:
        return request["inputs"]

    def predict(self, texts: list[str]) -> list[Any]:
        return self.answer(texts)


app = litserve.LitServer(
    Model(api_path="/", max_batch_size=32, batch_timeout=0.005), accelerator="cpu", timeout=False
)
