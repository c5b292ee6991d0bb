"""Finding a model and its task. Nothing here loads one."""

import pytest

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
    assert "set HF_TRUST_REMOTE_CODE=1" in project.refuse("hf:acme/model")
    server = project.serve("hf:", env={"HF_MODEL_ID": "acme/model", "HF_TRUST_REMOTE_CODE": "yes"})
    assert server.post("/", {"inputs": 1}).json() == str(hub)
    assert server.status()["apps"][0]["name"] == "model"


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
