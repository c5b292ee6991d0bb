"""Each example, served for real, answers as its model does with no server."""

import runpy

import bentomls
import pytest
import speech
from differential.bentoml.asking import FORM, form
from harness import ROOT

# One worker takes all of these, so that it alone imports transformers.
pytestmark = pytest.mark.xdist_group("examples")

EXAMPLES = ROOT / "examples"


def test_similarity(project):
    folder = EXAMPLES / "similarity"
    inputs = {
        "source_sentence": "The cat sleeps",
        "sentences": ["A kitten is napping", "Stocks fell today", "The cat sleeps"],
    }
    expected = runpy.run_path(folder / "handler.py")["EndpointHandler"]()({"inputs": inputs})
    assert expected[1] < 0.2 < 0.5 < expected[0] < expected[2] == 1

    server = project.serve(folder)
    assert server.post("/", {"inputs": inputs}).json() == pytest.approx(expected, abs=2e-4)
    assert "source_sentence" in server.post("/", {"inputs": "The cat sleeps"}).json()["error"]


def test_sentiment(project):
    from transformers import pipeline

    model = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    classify = pipeline("text-classification", model=model)

    folder = EXAMPLES / "sentiment"
    server = project.serve(folder / "config.yaml", "--app-dir", folder)
    for text, label in ("What a lovely day", "POSITIVE"), ("It was dull. " * 500, "NEGATIVE"):
        score = classify(text, truncation=True)[0]["score"]
        answer = server.post("/sentiment", text.encode()).json()
        assert answer == {"label": label, "score": pytest.approx(score, abs=1e-4)}


def test_completion(project):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    prompt = tokenizer("The best thing about cats is", return_tensors="pt")
    output = model.generate(**prompt, max_new_tokens=12, do_sample=False)

    server = project.serve("completion:app", "--app-dir", EXAMPLES / "completion")
    reply = server.post("/complete", {"text": "The best thing about cats is", "tokens": 12})
    assert reply.headers["Transfer-Encoding"] == "chunked"
    assert reply.text == tokenizer.decode(output[0, -12:])
    assert server.post("/complete", {"text": ""}).status == 422


def test_whisper(project):
    server = project.serve(EXAMPLES / "whisper", env=bentomls.env(project))

    def transcribe(audio):
        return server.later("POST", "/transcribe", form(audio=("a.wav", "audio/wav", audio)), FORM)

    said = "over the lazy dog", "good morning"
    clips = [speech.say("The quick brown fox jumps over the lazy dog")]
    clips.append(speech.say("Good morning to all of you", "kal"))  # At half of Whisper's rate.
    for words, reply in zip(said, list(map(transcribe, clips)), strict=True):
        assert words in reply.result().text.lower()
    assert transcribe(b"not audio").result().json() == [{"error": "send a WAV file"}]
