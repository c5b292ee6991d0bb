"""Tiny models with random weights, and calls of them that know nothing of batching.

A request with `gate` stays in the handler until that file exists, so that others pile up behind it.
"""

import contextlib
import functools
import os
import random
import time
from pathlib import Path

import numpy
import torch
import transformers as t
from tokenizers import Tokenizer, models, pre_tokenizers

# Named here, the classes are imported once for all apps of a module, and not by each.
from transformers import BertForSequenceClassification, GPT2LMHeadModel

SIZES = {"vocab_size": 64, "pad_token_id": 0}
BERT = {
    **SIZES,
    **{"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2},
    **{"intermediate_size": 32, "initializer_range": 0.5},
}
POISON = 63


def gpt2():
    config = t.GPT2Config(
        vocab_size=64, n_embd=32, n_layer=1, n_head=2, bos_token_id=1, eos_token_id=7
    )
    config.initializer_range = 0.5
    return GPT2LMHeadModel(config)


def t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = t.T5Config(**SIZES, **sizes, decoder_start_token_id=0, initializer_factor=3.0)
    model = t.T5ForConditionalGeneration(config)
    model.generation_config.eos_token_id = [*range(1, 12)]
    return model


def bart_decoder():
    """It counts positions from the start of its padding."""
    sizes = {"d_model": 32, "decoder_layers": 1, "decoder_attention_heads": 2, "init_std": 0.5}
    return t.BartForCausalLM(t.BartConfig(**SIZES, **sizes, forced_eos_token_id=None))


def bert():
    return BertForSequenceClassification(t.BertConfig(**BERT))


def as_librarys(cls):
    """Stands for one of transformers' own models that has this quirk."""
    cls.__module__ = BertForSequenceClassification.__module__
    return cls


@as_librarys
class Fragile(BertForSequenceClassification):
    def forward(self, input_ids, attention_mask=None, **_):
        if len(input_ids) > 4:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 1 GiB")
        if (input_ids == POISON).any():
            raise ValueError("poison")
        return super().forward(input_ids, attention_mask)


@as_librarys
class Unbatchable(BertForSequenceClassification):
    def forward(self, input_ids, attention_mask=None, **_):
        assert len(input_ids) == 1, "one at a time"
        return super().forward(input_ids, attention_mask)


@as_librarys
class Farsighted(BertForSequenceClassification):
    """Sees its padding only in a long batch."""

    def forward(self, input_ids, attention_mask=None, **_):
        return super().forward(input_ids, attention_mask if input_ids.shape[1] < 9 else None)


@as_librarys
class Mixing(BertForSequenceClassification):
    def forward(self, input_ids):
        logits = super().forward(input_ids).logits
        return [logits + logits.mean(0)]


@as_librarys
class Tying(GPT2LMHeadModel):
    """In a batch, it picks another token after the sixth."""

    @functools.wraps(GPT2LMHeadModel.forward)
    def forward(self, **inputs):
        output = super().forward(**inputs)
        if len(output.logits) > 1 and output.past_key_values.get_seq_length() == 6:
            output.logits = output.logits.roll(1, -1)
        return output


class Custom(BertForSequenceClassification):
    """The user's own, with a side effect and with code that only one row may meet."""

    def forward(self, input_ids, attention_mask=None, **_):
        with open("custom-calls", "a") as file:
            file.write(".")
        logits = super().forward(input_ids, attention_mask).logits
        return [logits - logits.max()]


def custom():
    model = Custom(t.BertConfig(**BERT))
    model.bert.__class__ = as_librarys(type("custom", (t.BertModel,), {}))
    return model


def draw_after_seeding(model, ids):
    seed = int(ids.sum())
    random.seed(seed), numpy.random.seed(seed), torch.manual_seed(seed)
    forward(model, ids)
    return torch.tensor([random.random(), numpy.random.rand(), torch.rand(())])


def raise_oddly(model, ids):
    logits = forward(model, ids)
    if ids[0, 0] < 3:
        raise (StopIteration, SystemExit, KeyboardInterrupt)[ids[0, 0]]
    return logits


@as_librarys
class TwoWays(BertForSequenceClassification):
    def forward(self, input_ids, attention_mask=None, **_):
        return -super().forward(input_ids, attention_mask).logits


def either_way(model, ids):
    return model(ids) if ids.shape[1] % 2 else super(TwoWays, model).forward(ids).logits


def probe(model, ids):
    """Some requests look inside the model, with a hook that they remove again."""
    if ids.shape[1] != 5:
        return model(ids).logits
    seen = []
    with model.classifier.register_forward_hook(lambda *call: seen.append(call[2])):
        model(ids)
    return torch.cat(seen)


def hooked():
    model = bert()
    model.classifier.register_forward_hook(lambda *_: None)
    return model


def generate(**options):
    return lambda model, ids: model.generate(ids, attention_mask=torch.ones_like(ids), **options)


def forward(model, ids):
    with torch.no_grad():
        return model(input_ids=ids, attention_mask=torch.ones_like(ids))[0]


def within(context):
    def call(model, ids):
        with context():
            logits = model(ids).logits
        return torch.tensor([logits.requires_grad, logits.is_inference(), *logits[0].tolist()])

    return call


def sample(model, ids):
    torch.manual_seed(0)
    return model.generate(ids, do_sample=True, max_new_tokens=4)


def saliency(model, ids):
    model.zero_grad()
    model(ids).logits[0, 0].backward()
    return model.classifier.weight.grad[0]


def padded_on_the_right(model, ids):
    ids = torch.nn.functional.pad(ids, (0, 2))
    return model.generate(ids, attention_mask=(ids != 0).long(), max_new_tokens=4)


def make_tokenizer():
    words = Tokenizer(models.WordLevel({str(n): n for n in range(64)}, "0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return t.PreTrainedTokenizerFast(tokenizer_object=words)


def picture(model, ids):
    with torch.inference_mode():
        return model(torch.linspace(0, 1, 192).view(1, 3, 8, 8) * ids.sum() / 50).pooler_output


CASES = {
    "greedy": (t5, generate(max_new_tokens=6)),
    "beams": (t5, generate(max_new_tokens=5, num_beams=2, num_return_sequences=2)),
    "decoder": (gpt2, generate(max_new_tokens=6)),
    "max_length": (gpt2, generate(max_length=10)),
    "right_padded": (gpt2, padded_on_the_right),
    "classifier": (bert, forward),
    "tokens": (lambda: t.BertModel(t.BertConfig(**BERT)), forward),
    "direct": (bert, lambda model, ids: model.forward(input_ids=ids, return_dict=True).logits),
    "spans": (lambda: t.BertForQuestionAnswering(t.BertConfig(**BERT)), forward),
    "picture": (lambda: t.ViTModel(t.ViTConfig(**BERT, image_size=8, patch_size=4)), picture),
    "no_mask": (bert, within(contextlib.nullcontext)),
    "no_grad": (bert, within(torch.no_grad)),
    "inference_mode": (bert, within(torch.inference_mode)),
    "autocast": (bert, within(lambda: torch.autocast("cpu"))),
    "sampling": (gpt2, sample),
    "scores": (t5, lambda m, ids: m.generate(ids, max_length=3, return_dict_in_generate=True)[0]),
    "bf16": (lambda: gpt2().bfloat16(), generate(max_new_tokens=2)),
    "int8": (lambda: torch.ao.quantization.quantize_dynamic(bert()), forward),
    "convbert": (lambda: t.ConvBertModel(t.ConvBertConfig(**BERT, embedding_size=32)), forward),
    "farsighted": (lambda: Farsighted(t.BertConfig(**BERT)), forward),
    "mixing": (lambda: Mixing(t.BertConfig(**BERT)), lambda model, ids: model(ids)[0]),
    "misplaced": (bart_decoder, generate(max_new_tokens=4)),
    "tying": (lambda: Tying(gpt2().config), generate(min_new_tokens=4, max_new_tokens=4)),
    "custom": (custom, forward),
    "seeded": (bert, draw_after_seeding),
    "odd": (bert, raise_oddly),
    "cache": (gpt2, forward),
    "hooked": (hooked, forward),
    "probed": (bert, probe),
    "two_ways": (lambda: TwoWays(t.BertConfig(**BERT)), either_way),
    "saliency": (bert, saliency),
    "fragile": (lambda: Fragile(t.BertConfig(**BERT)), forward),
    "unbatchable": (lambda: Unbatchable(t.BertConfig(**BERT)), forward),
}


@functools.cache
def load(case):
    """`status` goes by the name of a model's class."""
    torch.manual_seed(0)
    model = CASES[case][0]().eval()
    model.__class__ = type(case, (type(model),), {"__module__": type(model).__module__})
    return model


def wait_at(gate):
    Path(f"at-{gate}").touch()
    while not Path(gate).exists():
        time.sleep(0.002)


def answer(case, ids="", gate=None):
    if gate:
        return wait_at(gate)
    # Two threads in here at once would meet each other's file.
    with open(f"inside-{os.getpid()}", "x"):
        tokens = torch.tensor([[*map(int, ids.split(","))]])
        time.sleep(0.001)
    os.remove(f"inside-{os.getpid()}")
    return CASES[case][1](load(case), tokens).tolist()
