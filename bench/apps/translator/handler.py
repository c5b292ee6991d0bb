"""A handler that generates for one text at a time, and knows nothing of batching."""

import os
from typing import Any

from transformers import AutoModelForSeq2SeqLM, AutoTokenizer


class EndpointHandler:
    def __init__(self, path: str = "") -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(os.environ["BENCH_MODEL"])
        self.model = AutoModelForSeq2SeqLM.from_pretrained(os.environ["BENCH_MODEL"])

    def __call__(self, data: dict[str, Any]) -> Any:
        text = f"translate English to German: {data['inputs']}"
        inputs = self.tokenizer([text], return_tensors="pt").to("cpu")
        output = self.model.to("cpu").generate(**inputs, max_new_tokens=24)
        return self.tokenizer.batch_decode(output, skip_special_tokens=True)[0]
