"""Which adapter gets a target, and what the user's Python files say before they are run."""

import ast
import subprocess
import sys

import pytest
from hotdesk import frameworks, spec
from hotdesk.base import python_source
from hotdesk.base.errors import UserError

BENTOML = "import bentoml\n@bentoml.service\nclass Hello: ..."
SERVE = "@serve.deployment(ray_actor_options={'num_cpus': 2})\nclass Model: ..."
CONFIG = "applications: [{import_path: 'main:app'}]"


@pytest.fixture
def read(project, monkeypatch):
    monkeypatch.chdir(project.path)

    def read(text, files):
        for name, content in files.items():
            project.write(name, content)
        folder = str(project.path)
        target = spec.Target(text=text, arguments={}, app_dir=folder, name=None, route_prefix=None)
        return frameworks.read(target).apps[0].template

    return read


@pytest.mark.parametrize(
    ("text", "files", "framework"),
    [
        ("main:app", {}, "asgi"),
        ("main:app", {"main.py": '"""\nfrom ray import serve\n"""  # Not ray.serve.'}, "asgi"),
        ("main:app", {"main.py": f'"""\n{BENTOML}\n"""'}, "asgi"),
        ("hf:app", {"hf.py": "app = 1"}, "asgi"),
        ("main:app", {"main.py": "if True: from ray import \\\n  serve"}, "ray_serve"),
        ("main:app", {"main.py": "import ray\nray.serve.deployment(len)"}, "ray_serve"),
        ("serve.yaml", {"serve.yaml": CONFIG}, "ray_serve"),
        ("config", {"config": CONFIG}, "ray_serve"),
        ("main:Hello", {"main.py": f"import os; {BENTOML}"}, "bentoml"),
        ("main.py", {"main.py": f"# coding: cp1252\n# é\n{BENTOML}".encode("cp1252")}, "bentoml"),
        (".", {"service.py": BENTOML}, "bentoml"),
        (".", {"service.py": BENTOML, "handler.py": ""}, "huggingface"),
        ("handler.py", {"handler.py": BENTOML}, "huggingface"),
        (".", {"config.json": '{"architectures": ["BertModel"]}'}, "huggingface"),
    ],
)
def test_a_target_goes_to_the_adapter_that_recognises_it(read, text, files, framework):
    assert read(text, files).framework == framework


@pytest.mark.parametrize(
    ("text", "files", "cause"),
    [
        ("absent", {}, "there is no file or folder 'absent'"),
        (".", {"notes.txt": ""}, "there is no handler.py in"),
        ("pod.yaml", {"pod.yaml": "kind: Pod"}, "pod.yaml holds no Serve config"),
        ("chart.yaml", {"chart.yaml": "name: mine"}, "chart.yaml holds no Serve config"),
        ("model.bin", {"model.bin": b"\x80\x02weights"}, "model.bin is no config file"),
    ],
)
def test_what_no_adapter_recognises_gets_the_kinds_of_target(read, text, files, cause):
    with pytest.raises(UserError) as raised:
        read(text, files)
    for words in cause, "hotdesk.yaml", "BentoML", "hf:MODEL", "Ray Serve", "ASGI":
        assert words in str(raised.value)


def test_a_module_that_cannot_be_parsed_is_not_called_absent(read):
    with pytest.raises(UserError, match=r"no app in .*service\.py.*as in service:app"):
        read("service", {"service.py": f"{BENTOML}\ndef ("})


def test_a_misspelt_serve_config_is_still_explained_as_one(read, capsys):
    with pytest.raises(UserError, match="there is no app here"):
        read("serve.yaml", {"serve.yaml": CONFIG.replace("pp", "p", 1)})
    assert "Did you mean 'applications'?" in capsys.readouterr().err


def test_a_model_card_that_is_not_utf_8_is_named(read):
    with pytest.raises(UserError, match=r"README\.md is not UTF-8"):
        read(".", {"config.json": "{}", "README.md": "---\n---".encode("utf-16")})


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_model_card_is_read_with_any_line_ends(read, end):
    card = end.join(["---", "pipeline_tag: fill-mask", "---"]).encode("utf-8-sig")
    assert read(".", {"config.json": "{}", "README.md": card}).code["task"] == "fill-mask"


def test_a_deployments_resources_are_read_from_code_and_not_from_comments(read):
    files = {
        "main.py": "import ray.serve; from parts import \\\n  model",
        "parts/model.py": f"# Set num_cpus and num_gpus here.\n{SERVE}",
    }
    template = read("main:app", files)
    assert (template.cpus, template.gpus) == (2, 0)


TOY = """
    from hotdesk import spec

    TARGETS = "toy:NAME"

    def recognises(target):
        return target.text.startswith("toy:")

    def read(target):
        template = spec.Template(framework="toy", code={}, module="toy")
        return spec.Manifest(apps=[spec.AppManifest(name="toy", template=template)])
"""


def test_a_new_framework_is_one_folder_and_one_line(read, project, monkeypatch):
    project.write("adapters/toy/__init__.py", TOY)
    monkeypatch.setattr(frameworks, "__path__", [*frameworks.__path__, f"{project.path}/adapters"])
    monkeypatch.setattr(frameworks, "ADAPTERS", ["toy", *frameworks.ADAPTERS])
    assert read("toy:car", {}).framework == "toy"
    with pytest.raises(UserError, match="toy:NAME"):
        read("absent", {})


def test_recognising_a_target_imports_nothing_slow(project):
    code = (
        "import sys; from hotdesk import frameworks as f; f.is_script('a.py'); print(*sys.modules)"
    )
    imported = subprocess.check_output([sys.executable, "-c", code], cwd=project.path, text=True)
    slow = {"yaml", "asyncio", "starlette", "bentoml", "orjson", "packaging", "hotdesk.worker"}
    assert "hotdesk.frameworks.asgi" in imported.split() and not slow & set(imported.split())


LATE_IMPORTS = """
    async def app(scope, receive, send):
        if scope["type"] != "http": return
        if True: import after_colon
        import os, \\
            continued
        from parts \\
            import part
        body = f"{after_colon.WORD} {continued.WORD} {part.WORD}".encode()
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": body})
"""


def test_an_import_after_a_colon_or_across_a_backslash_is_part_of_the_version(project):
    def write(word):
        for name in "after_colon", "continued", "parts/part":
            project.write(f"{name}.py", f"WORD = {word!r}")

    project.write("main.py", LATE_IMPORTS)
    write("old")
    server = project.serve("main:app")
    write("new")
    assert server.get().text == "old old old"
    assert "replaced" in project.hotdesk("deploy", "main:app").stdout
    assert server.get().text == "new new new"


def test_source_and_bytecode_show_the_same_imports():
    many = "".join(f"v{number} = {number}.5\n" for number in range(300))  # For wide arguments.
    text = many + (
        "import a.b as c, d\nfrom . import e\nfrom ..f.g import h, i as j\nfrom k import *\n"
        "class Model:\n    def load(self):\n        if self: import l; from .m import n\n"
    )
    names = {"a.b", "d", ".e", "..f.g.h", "..f.g.i", "k.*", "l", ".m.n"}
    assert set(python_source.imported_names(ast.parse(text))) == names
    assert set(python_source.compiled_imports(compile(text, "", "exec"))) == names


def test_a_module_saved_as_utf_16_is_named(project):
    project.write("main.py", "app = 1".encode("utf-16"))
    said = project.refuse("main:app")
    assert "main.py" in said and "utf-8" in said.lower()
