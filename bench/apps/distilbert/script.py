"""The deployment's work with no server: loads the model, and prints one text's label."""

import os
import sys

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

folder = os.environ["BENCH_MODEL"]
tokenizer = AutoTokenizer.from_pretrained(folder)
model = AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.float32)
with torch.inference_mode():
    logits = model(**tokenizer(sys.argv[1], return_tensors="pt")).logits
print(model.config.id2label[int(logits.argmax())], flush=True)
