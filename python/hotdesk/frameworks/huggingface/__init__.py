"""Hugging Face Inference Endpoints: a folder with a `handler.py`, or a model with none."""

import os

from hotdesk import spec
from hotdesk.base import importing

TARGETS = "a Hugging Face handler.py or its folder, a model's folder, or hf:MODEL"


def recognises(target: spec.Target) -> bool:
    text = target.text
    if os.path.isdir(text):
        from hotdesk.frameworks.huggingface import _target

        return _target.recognises_folder(text)
    if text.startswith("hf:"):  # `hf:app` may mean the `app` in an hf.py.
        return not (text[3:].isidentifier() and importing.find_file("hf", target.app_dir))
    return os.path.basename(text) == "handler.py" and os.path.isfile(text)


def explain_miss(target: spec.Target) -> str | None:
    from hotdesk.frameworks.huggingface import _target

    return _target.explain_empty(target.text) if os.path.isdir(target.text) else None


def read(target: spec.Target) -> spec.Manifest:
    from hotdesk.frameworks.huggingface import _target

    return _target.read(target)
