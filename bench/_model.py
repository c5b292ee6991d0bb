"""DistilBERT, and what it takes to serve it with no network."""

import json
import shutil
from collections.abc import Collection
from typing import Any

from bench import _peers
from bench._errors import BenchError
from bench._servers import Server, Work

_NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_FOLDER = _peers.ROOT / "build" / "models" / "distilbert"
_TEXT = "The queue was short, the answer came at once, and it was a pleasure to use."

BODY = json.dumps({"text": _TEXT}).encode()


def prepare(contenders: Collection[str]) -> None:
    for name in contenders:
        _peers.add_packages(name, "torch", "transformers")
    if not _FOLDER.exists():
        print(f"Downloading {_NAME}", flush=True)
        _download()


def _download() -> None:
    """Keeps the weights as published, which can be mapped, and as halves, which cannot."""
    from huggingface_hub import snapshot_download
    from safetensors.numpy import load_file, save_file

    try:
        published = snapshot_download(
            _NAME,
            allow_patterns=[
                "config.json",
                "model.safetensors",
                "tokenizer_config.json",
                "vocab.txt",
            ],
        )
    except OSError as error:
        raise BenchError(f"cannot download {_NAME}: {error}") from None
    draft = _FOLDER.with_suffix(".draft")
    for precision in "float32", "float16":
        shutil.copytree(published, draft / precision, dirs_exist_ok=True)
    weights = draft / "float16" / "model.safetensors"
    halves = {name: array.astype("float16") for name, array in load_file(weights).items()}
    weights.unlink()
    save_file(halves, weights, metadata={"format": "pt"})
    draft.rename(_FOLDER)


def work(*, stored_as: str = "float32", flags: Collection[str] = (), **options: Any) -> Work:
    """It always runs in float32. `options` are the deployment's."""
    env = {"BENCH_MODEL": str(_FOLDER / stored_as), "BENCH_OPTIONS": json.dumps(options)}
    return Work("distilbert", env=env, flags=flags)


def ask(server: Server, **extra: str) -> int:
    """Returns the pid of the replica that answered."""
    answer = server.post(json.dumps({"text": _TEXT, **extra}).encode())
    if answer["label"] != "POSITIVE":
        raise BenchError(f"the model's answer was {answer!r}")
    return int(answer["pid"])
