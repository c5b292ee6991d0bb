import asyncio
import json
import os
from pathlib import Path
from typing import Any

import torch
from ray import serve
from starlette.requests import Request
from transformers import AutoModelForSequenceClassification, AutoTokenizer

_FOLDER = os.environ["BENCH_MODEL"]
_OPTIONS = json.loads(os.environ["BENCH_OPTIONS"])


@serve.deployment(ray_actor_options={"num_cpus": 0}, **_OPTIONS)
class Sentiment:
    def __init__(self) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(_FOLDER)
        self.model = AutoModelForSequenceClassification.from_pretrained(
            _FOLDER, dtype=torch.float32
        )

    async def __call__(self, request: Request) -> dict[str, Any]:
        body = await request.json()
        if "hold" in body:  # Keeps this replica's slot until the caller removes the file.
            Path(body["hold"]).touch()
            while Path(body["hold"]).exists():
                await asyncio.sleep(0.05)
        with torch.inference_mode():
            logits = self.model(**self.tokenizer(body["text"], return_tensors="pt")).logits
        return {"label": self.model.config.id2label[int(logits.argmax())], "pid": os.getpid()}


app = Sentiment.bind()
