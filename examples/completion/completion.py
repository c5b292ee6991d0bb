"""Continues a text and streams each token as it is chosen, as a FastAPI app."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from typing import Any

import torch
from fastapi import FastAPI, Request
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field
from tokenizers.decoders import DecodeStream
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"


class Prompt(BaseModel):
    # A character is four tokens at worst, and the model has room for 1,024.
    text: str = Field(min_length=1, max_length=200)
    tokens: int = Field(default=20, ge=1, le=100)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Any]]:
    yield {
        "tokenizer": AutoTokenizer.from_pretrained(MODEL).backend_tokenizer,
        "model": AutoModelForCausalLM.from_pretrained(MODEL),
    }


app = FastAPI(lifespan=lifespan)


@app.post("/complete")
def complete(prompt: Prompt, request: Request) -> StreamingResponse:
    pieces = generate(request.state.model, request.state.tokenizer, prompt)
    return StreamingResponse(pieces, media_type="text/plain")


def generate(model: Any, tokenizer: Any, prompt: Prompt) -> Iterator[str]:
    """Always takes the likeliest token. Texts this short do without a key-value cache."""
    ids = tokenizer.encode(prompt.text).ids
    decoder = DecodeStream(skip_special_tokens=True)
    for _ in range(prompt.tokens):
        with torch.inference_mode():
            token = int(model(torch.tensor([ids])).logits[0, -1].argmax())
        if token == model.config.eos_token_id:
            return
        # A token can end in the middle of a character, and then has no text yet.
        if piece := decoder.step(tokenizer, token):
            yield piece
        ids.append(token)
