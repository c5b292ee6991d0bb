"""Scores how close in meaning some sentences are to another, as an Inference Endpoints handler."""

from typing import Any

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

MODEL = "Xenova/all-MiniLM-L6-v2"
TOKENS_MAX = 256  # What the model was made for. Longer sentences are cut.
SENTENCES_MAX = 256
USAGE = 'send {"inputs": {"source_sentence": "...", "sentences": ["...", "..."]}}'


class EndpointHandler:
    def __init__(self, path: str = "") -> None:
        self.model = onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"))
        self.tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
        self.tokenizer.enable_truncation(TOKENS_MAX)
        self.tokenizer.no_padding()

    def __call__(self, data: dict[str, Any]) -> list[float]:
        match data["inputs"]:
            case {"source_sentence": str(source), "sentences": list(sentences)}:
                if len(sentences) > SENTENCES_MAX:
                    raise ValueError(f"send at most {SENTENCES_MAX} sentences")
                meaning = self.embed(source)
                return [round(float(meaning @ self.embed(other)), 4) for other in sentences]
        raise ValueError(USAGE)

    def embed(self, sentence: str) -> Any:
        """A vector of length 1, so that the product of two is their cosine."""
        ids = np.array([self.tokenizer.encode(sentence).ids])
        inputs = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "token_type_ids": np.zeros_like(ids),
        }
        mean = self.model.run(None, inputs)[0][0].mean(axis=0)
        return mean / np.linalg.norm(mean)
