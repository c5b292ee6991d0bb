"""Which changes to a handler's state `--auto-batch` sees. Libraries' classes are imitated."""

import pytest
from hotdesk.worker.batching.auto_batch._state import Snapshot


def library_object(module, name, **attributes):
    made = type(name, (), {"__module__": module})()
    vars(made).update(attributes)
    return made


class Context:
    text = ""


class Handler:
    def __init__(self):
        self.labels = {number: {"name": str(number)} for number in range(1000)}
        self.state = {}
        self.contexts = [Context()]
        self.model = library_object(
            "transformers.models",
            "BartModel",
            config=library_object("transformers.models", "BartConfig"),
            generation_config=library_object("transformers.generation", "GenerationConfig"),
        )
        self.pipe = library_object("transformers.pipelines", "TextPipeline", call_count=0)
        self.painter = library_object("diffusers.pipelines", "StableDiffusionPipeline")


@pytest.fixture(autouse=True)
def libraries_are_not_the_users(monkeypatch):
    is_users = lambda cls: cls.__module__ == __name__  # noqa: E731
    monkeypatch.setattr("hotdesk.worker.batching.auto_batch._state._is_users", is_users)


@pytest.mark.parametrize(
    ("statement", "names"),
    [
        ("self.state['text'] = 'a'", ["self.state"]),
        ("self.contexts[0].text = 'a'", ["self.contexts[...].text"]),
        ("self.model.config.decoder_start_token_id = 5", None),
        ("self.model.generation_config.bad_words_ids = [[5]]", None),
        ("self.model.generation_config = Context()", None),
        ("self.painter._guidance_scale = 2.0", None),
        ("self.pipe.call_count += 1", []),
    ],
)
def test_a_change_is_named(statement, names):
    handler = Handler()
    snapshot = Snapshot(handler)
    exec(statement, {"self": handler, "Context": Context})
    expected = [statement.split()[0]] if names is None else names
    assert [change.name for change in snapshot.find_changes()] == expected
