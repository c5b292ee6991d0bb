"""Says whether a text is positive or negative, as a Ray Serve deployment."""

from typing import Any

from ray import serve
from starlette.requests import Request
from transformers import pipeline

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


@serve.deployment
class Sentiment:
    def __init__(self) -> None:
        self.classify = pipeline("text-classification", model=MODEL)

    async def __call__(self, request: Request) -> Any:
        text = (await request.body()).decode(errors="replace")
        return self.classify(text, truncation=True)[0]


app = Sentiment.bind()
