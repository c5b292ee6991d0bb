"""Finding a model and its task. Nothing here loads one."""

import huggingface_hub
import pytest
from hotdesk.frameworks.huggingface import _hub

HANDLER = """
class EndpointHandler:
    def __init__(self, path): self.path = path
    def __call__(self, data): return self.path
"""


@pytest.fixture
def hub(project):
    """A Hub cache that holds acme/model, with the network off."""
    repository = "hub/models--acme--model"
    project.write(f"{repository}/refs/main", "a" * 40)
    project.env |= {"HF_HUB_CACHE": str(project.path / "hub"), "HF_HUB_OFFLINE": "1"}
    return project.write(f"{repository}/snapshots/{'a' * 40}/handler.py", HANDLER).parent


def test_code_from_the_hub_runs_only_when_trusted(project, hub):
    (hub / "config.json").write_text('{"architectures": ["BertForMaskedLM"]}')
    for arguments in [], ["task=fill-mask"]:
        assert "is served by its handler.py" in project.refuse("hf:acme/model", *arguments)
    server = project.serve("hf:", env={"HF_MODEL_ID": "acme/model", "HF_TRUST_REMOTE_CODE": "yes"})
    assert server.post("/", {"inputs": 1}).json() == str(hub)
    assert server.status()["apps"][0]["name"] == "model"


@pytest.mark.parametrize(
    ("files", "left"),
    [
        ("model.safetensors model.bin dense/config.json dense/model.bin", "model.bin"),
        ("dense/config.json dense/model.bin dense/model.safetensors", "dense/model.bin"),
        ("config.json model.bin model.onnx", "model.onnx"),
    ],
)
def test_pickled_weights_are_fetched_only_where_there_are_no_others(
    project, monkeypatch, files, left
):
    fetched = set()

    def snapshot_download(name, revision, token, **patterns):
        for path in huggingface_hub.utils.filter_repo_objects(files.split(), **patterns):
            project.write(f"model/{path}", "")
            fetched.add(path)
        return project.path / "model"

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    _hub.download("acme/model", None)
    assert set(files.split()) - fetched == {left}


def test_nothing_stands_in_for_a_handler_that_was_named(project):
    project.write("model/config.json", '{"architectures": ["BertForMaskedLM"]}')
    said = project.refuse("model", env={"HF_DEFAULT_PIPELINE_NAME": "mine.py"})
    assert "has no such file" in said


def test_a_bare_hf_serves_the_containers_folder(project):
    folder = project.write("mounted/handler.py", HANDLER).parent
    server = project.serve("hf:", env={"HF_MODEL_DIR": str(folder)})
    assert server.post("/", {"inputs": 1}).json() == str(folder)


def test_a_module_named_hf_is_still_a_module(project):
    project.write("hf.py", "from starlette.responses import Response\napp = Response('mine')")
    assert project.serve("hf:app").get().text == "mine"


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["hf:acme/absent"], "cannot get 'acme/absent' from the Hugging Face Hub"),
        (["hf:acme/model", "revision=v2"], "cannot get revision 'v2' of 'acme/model'"),
        (["hf:acme/model", "revision="], "Write a branch, a tag or a commit"),
        (["model", "revision=v2"], "is a folder, which has no revisions"),
        (["hf:./absent"], "there is no folder './absent'"),
        (["broken"], "config.json is not a model's config"),
        (["model", "max_batch_size=0"], "max_batch_size is '0'. It must be from 1 to 1024"),
        (["model", "dtype=int3"], "dtype is 'int3'"),
        (["model", "tsk=a"], "a model has no setting 'tsk'"),
    ],
)
def test_a_bad_target_is_refused(project, hub, arguments, complaint):
    project.write("model/config.json", '{"architectures": ["BertForMaskedLM"]}')
    project.write("broken/config.json", "[")
    assert complaint in project.refuse(*arguments)
