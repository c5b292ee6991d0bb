"""`--auto-batch`: answers are those of one request at a time, or `status` says why none merge."""

import itertools
import json
from pathlib import Path

import numpy
import pytest
from harness import Project, wait_for

pytestmark = [pytest.mark.plain, pytest.mark.xdist_group("auto_batch")]

APPS = "plain", "routes", "graph", "forgetful", "surprising", "locking", "hiding", "piped", "asgi"
INPUTS = [",".join(str(12 + (7 * n + 11 * at) % 50) for at in range(3 + n % 4)) for n in range(8)]
_gates = itertools.count()


class App:
    def __init__(self, project, server, name):
        self.project, self.server, self.name = project, server, name

    def status(self):
        return self.server.status()["apps"][APPS.index(self.name)]["deployments"][-1]

    def ask(self, case, query):
        return self.server.later("GET", f"/{self.name}/?case={case}&{query}")

    def alone(self, case, inputs=INPUTS):
        return [self.ask(case, f"ids={ids}").result().json() for ids in inputs]

    def together(self, case, inputs=INPUTS):
        gate = f"gate{next(_gates)}"
        first = self.ask(case, f"gate={gate}")
        wait_for((self.project.path / f"at-{gate}").exists)
        replies = []
        for ids in inputs:  # In this order.
            replies.append(self.ask(case, f"ids={ids}"))
            wait_for(lambda: sum(map(self.status().get, ("waiting", "running"))) > len(replies))
        self.project.write(gate, "")
        assert first.result().status == 200
        return [reply.result() for reply in replies]

    def tally(self, case, calls):
        def find():
            mine = (t for t in self.status()["batching"] if t["name"].split(".")[0] == case)
            return next((tally for tally in mine if tally["calls"] >= calls), None)

        return wait_for(find)

    def compare(self, case, rounds=2, inputs=INPUTS):
        """The last round comes after those that hotdesk probes."""
        expected = self.alone(case, inputs)
        assert len(set(map(str, expected))) > 1
        for _ in range(rounds):
            for reply, wanted in zip(self.together(case, inputs), expected, strict=True):
                assert numpy.shape(reply.json()) == numpy.shape(wanted)
                numpy.testing.assert_allclose(reply.json(), wanted, atol=1e-4)
        return self.tally(case, len(inputs) * (rounds + 1))


@pytest.fixture(scope="module")
def apps(tmp_path_factory):
    with Project(tmp_path_factory.mktemp("auto_batch")) as project:
        shared = {"app_dir": str(Path(__file__).with_name("apps")), "auto_batch": True}
        listed = [
            {
                "name": name,
                "route_prefix": f"/{name}",
                "target": f"auto_batch_apps:{name}",
                **shared,
            }
            for name in APPS
        ]
        listed[-1]["target"] = "auto_batch_asgi:asgi"
        project.write("hotdesk.yaml", json.dumps({"apps": listed, "access_log": "off"}))
        server = project.serve("hotdesk.yaml")
        yield {name: App(project, server, name) for name in APPS}


@pytest.mark.parametrize(
    "case",
    [
        *("greedy", "beams", "decoder", "classifier", "tokens", "spans", "picture"),
        *("no_mask", "no_grad", "inference_mode", "direct", "seeded"),
    ],
)
def test_safe_calls_are_merged_and_answer_as_they_do_alone(apps, case):
    tally = apps["plain"].compare(case)
    assert tally["off_because"] is None
    assert tally["largest_rows"] > 2  # So some were padded.


@pytest.mark.parametrize("case", ["max_length", "right_padded"])
def test_where_padding_would_change_the_answer_only_equal_lengths_are_merged(apps, case):
    tally = apps["plain"].compare(case)
    assert (tally["largest_rows"], tally["off_because"]) == (2, None)


@pytest.mark.parametrize(
    ("case", "why"),
    [
        ("sampling", "they sample"),
        ("bf16", "torch.bfloat16"),
        ("autocast", "autocast"),
        ("int8", "quantized"),
        ("scores", "return_dict_in_generate"),
        ("hooked", "forward hooks"),
        ("saliency", "takes gradients"),
    ],
)
def test_unsafe_calls_run_alone_and_status_says_why(apps, case, why):
    tally = apps["plain"].compare(case, rounds=1)
    assert tally["largest_rows"] == 1
    assert why in tally["off_because"]


@pytest.mark.parametrize(
    ("case", "why"),
    [
        ("convbert", "a batch did not answer as its calls do alone: last_hidden_state is off by"),
        ("misplaced", "a batch did not answer as its calls do alone: logits is off by"),
        ("cache", "cannot be split among the callers. Pass use_cache=False"),
        ("unbatchable", "its batches fail with AssertionError: one at a time"),
    ],
)
def test_a_model_whose_first_batches_go_wrong_is_batched_no_more(apps, case, why):
    app = apps["plain"]
    assert why in app.compare(case, rounds=3)["off_because"]
    app.server.wait_for_log(f"--auto-batch runs calls of {case}.* alone, because .*{why}")
    assert why in app.project.hotdesk("status").stdout


@pytest.mark.parametrize(
    ("case", "easy", "hard"),
    [
        ("farsighted", INPUTS, [",".join(["20"] * count) for count in (8, 9, 9, 8)]),
        ("mixing", ["5,6,7"] * 8, [f"5,6,{last}" for last in range(10, 18)]),
    ],
)
def test_batches_that_a_model_gets_right_prove_nothing_of_harder_ones(apps, case, easy, hard):
    app = apps["plain"]
    for _ in range(4):
        app.together(case, easy)
    tally = app.tally(case, 4 * len(easy))
    assert tally["largest_rows"] > 2 and tally["off_because"] is None
    app.compare(case, rounds=1, inputs=hard)
    app.server.wait_for_log(f"runs calls of {case} alone, because a batch did not answer")


def test_one_answer_that_differs_is_taken_for_a_near_tie_but_several_are_not(apps):
    app, tied = apps["plain"], ["5,6,7", "8,9,10"]
    app.compare("tying", rounds=1, inputs=tied)
    app.compare("tying", rounds=1, inputs=[f"5,6,7,8,9,10,11,{last}" for last in range(12, 18)])
    tally = app.tally("tying", 16)
    assert tally["largest_rows"] > 2 and tally["off_because"] is None
    why = wait_for(lambda: app.compare("tying", rounds=1, inputs=tied)["off_because"])
    assert why.endswith("the tokens differ")


def test_a_users_own_forward_runs_once_for_each_request_around_a_merged_model(apps):
    app = apps["plain"]
    tally = app.compare("custom")
    assert tally["largest_rows"] > 2 and tally["off_because"] is None
    assert len((app.project.path / "custom-calls").read_text()) == 3 * len(INPUTS)


def test_whatever_a_handler_raises_fails_only_its_own_request(apps):
    app = apps["plain"]
    replies = app.together("odd", ["5,6", "0,6", "1,6", "2,6", "7,6"])
    assert [reply.status for reply in replies] == [200, 500, 500, 500, 200]


def test_a_hook_that_one_request_sets_sees_no_other_request(apps):
    app = apps["plain"]
    app.alone("probed", INPUTS[:1])
    replies = app.together("probed")
    numpy.testing.assert_allclose([r.json() for r in replies], app.alone("probed"), atol=1e-4)


def test_calls_of_a_models_own_forward_and_of_its_bases_are_kept_apart(apps):
    tally = apps["plain"].compare("two_ways", rounds=1)
    assert tally["largest_rows"] > 1 and tally["off_because"] is None


def test_after_an_error_or_an_out_of_memory_only_the_guilty_request_fails(apps):
    app = apps["plain"]
    expected = app.alone("fragile")
    replies = app.together("fragile", [*INPUTS[:3], "5,63,5", *INPUTS[3:]])
    assert replies.pop(3).status == 500
    numpy.testing.assert_allclose([reply.json() for reply in replies], expected, atol=1e-4)
    tally = app.tally("fragile", 16)
    assert 1 < tally["largest_rows"] <= 4
    assert tally["off_because"] is None
    app.server.wait_for_text("ValueError: poison")
    assert "out of memory" not in app.server.log()


@pytest.mark.parametrize("name", ["asgi", "routes", "graph"])
def test_def_routes_and_methods_behind_a_handle_are_batched_too(apps, name):
    assert apps[name].compare("greedy")["largest_rows"] > 5


def test_calls_through_a_pipeline_are_batched(apps):
    tally = apps["piped"].compare("classifier")
    assert tally["largest_rows"] > 2 and tally["off_because"] is None


def test_a_route_that_calls_no_model_does_not_wait_its_turn(apps):
    app = apps["routes"]
    assert app.server.get("/routes/ping").json() == "pong"
    held = app.ask("greedy", "gate=ping")
    wait_for((app.project.path / "at-ping").exists)
    assert app.server.get("/routes/ping").json() == "pong"
    app.project.write("ping", "")
    assert held.result().status == 200


def test_requests_wait_in_the_queue_until_they_can_start_and_may_leave_it(apps):
    app = apps["plain"]
    held = app.ask("greedy", "gate=queue")
    wait_for((app.project.path / "at-queue").exists)
    with app.server.connect(b"GET /plain/?case=greedy&gate=never HTTP/1.1\r\nHost: a\r\n\r\n"):
        app.server.wait_for_counts(running=1, waiting=1)
    app.server.wait_for_counts(running=1, waiting=0)
    app.project.write("queue", "")
    assert held.result().status == 200


def test_a_handler_that_keeps_a_request_on_self_is_never_interrupted(apps):
    app = apps["forgetful"]
    replies = app.together("classifier", [f"5,6&language={n}" for n in range(6)])
    assert [reply.json()[1] for reply in replies] == [*"012345"]
    tally = app.tally("classifier", 6)
    assert tally["largest_rows"] == 1
    assert "changes self.language before it calls the model" in tally["off_because"]


def test_state_that_first_changes_beside_waiting_requests_is_kept_from_them(apps):
    app = apps["surprising"]
    app.alone("classifier", ["5,6"])
    languages = ["en", "en", "en", "fr", "en"]
    replies = app.together("classifier", [f"5,6&language={each}" for each in languages])
    assert [reply.json()[1] for reply in replies] == languages
    assert app.tally("classifier", 6)["largest_rows"] == 3


@pytest.mark.parametrize(
    ("name", "why"), [("locking", "holds the lock self.lock"), ("hiding", "for another thread")]
)
def test_a_lock_around_the_model_call_is_no_deadlock(apps, name, why):
    assert why in apps[name].compare("classifier", rounds=1)["off_because"]


REPORTS_HANDLER = """
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import BlenderbotConfig, BlenderbotForConditionalGeneration
from transformers import PreTrainedTokenizerFast

device = "cpu"


def make_tokenizer():
    words = ["<pad>", "<s>", "</s>", *map(str, range(61))]
    inner = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, "<s>"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    inner.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 2)])
    return PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="<pad>", eos_token="</s>")


class EndpointHandler:
    def __init__(self, path=""):
        torch.manual_seed(0)
        sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
        sides = {f"{s}_{key}": sizes[key] for s in ("encoder", "decoder") for key in sizes}
        config = BlenderbotConfig(vocab_size=64, d_model=32, init_std=0.5, **sides)
        self.model = BlenderbotForConditionalGeneration(config).eval()
        self.model.generation_config.update(  # The kind of defaults that the real one has.
            num_beams=3, min_length=4, max_length=8, length_penalty=0.65,
            no_repeat_ngram_size=3, encoder_no_repeat_ngram_size=3,
        )
        self.tokenizer = make_tokenizer()

    def __call__(self, data):
        inputs = self.tokenizer([data.pop("inputs", data)], return_tensors="pt").to(device)
        model = self.model.to(device)
        reply_ids = model.generate(inputs["input_ids"], attention_mask=inputs["attention_mask"])
        return self.tokenizer.batch_decode(reply_ids, skip_special_tokens=True)[0]
"""


def test_the_flag_batches_a_handler_that_generates_with_its_models_defaults(project):
    project.write("chat/handler.py", REPORTS_HANDLER)
    server = project.serve("chat", "--auto-batch", "--max-replicas", "1", "--cpus", "1")
    bodies = [{"inputs": ids.replace(",", " ")} for ids in INPUTS]
    expected = [server.post("/", body).json() for body in bodies]
    assert len(set(expected)) > 1
    replies = [server.later("POST", "/", body) for body in bodies * 6]
    assert [reply.result().json() for reply in replies] == expected * 6

    (tally,) = wait_for(lambda: [t for t in server.deployment()["batching"] if t["calls"] == 56])
    assert tally["name"] == "BlenderbotForConditionalGeneration.generate"
    assert tally["batches"] < 40
    assert tally["off_because"] is None
