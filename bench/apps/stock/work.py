import os
import random
from collections.abc import Callable
from typing import Any

WORDS = "the queue was short and the answer came at once but nobody knew why it had been so slow"


def texts(count: int) -> list[str]:
    """From 5 to 40 words each, and the same in every run."""
    if text := os.environ.get("BENCH_TEXT"):
        return [text] * count
    draw = random.Random(1)
    return [" ".join(draw.choices(WORDS.split(), k=draw.randint(5, 40))) for _ in range(count)]


def load() -> Callable[[list[str]], list[Any]]:
    import torch
    from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

    folder = os.environ["BENCH_MODEL"]
    embeds = os.path.exists(f"{folder}/modules.json")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = (AutoModel if embeds else AutoModelForSequenceClassification).from_pretrained(folder)
    model.to(os.environ.get("BENCH_DEVICE", "cpu"))

    def answer(batch: list[str]) -> list[Any]:
        inputs = tokenizer(batch, padding=True, return_tensors="pt").to(model.device)
        with torch.inference_mode():
            outputs = model(**inputs)[0]
        if embeds:
            sums = (outputs * inputs["attention_mask"][..., None]).sum(1)
            return [{"embeddings": row} for row in torch.nn.functional.normalize(sums).tolist()]
        best = zip(*(each.tolist() for each in outputs.softmax(1).max(1)), strict=True)
        return [[{"label": model.config.id2label[i], "score": score}] for score, i in best]

    return answer
