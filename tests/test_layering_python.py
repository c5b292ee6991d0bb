"""Each Python package imports only what docs/architecture.md says that it may."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "python/hotdesk"

FRAMEWORK_PACKAGES = {"ray", "bentoml", "_bentoml_sdk", "_bentoml_impl", "fastapi", "transformers"}
MAY_IMPORT = {
    "worker": set(),
    "machine_file": {"worker"},
    "scripts": {"worker", "_launcher"},
    "frameworks": {"worker", "machine_file", "scripts"},
}
# Where a process is put together, before it knows its framework.
WIRING = {
    "worker/_main.py": {"frameworks"},
    "worker/_template.py": {"machine_file"},
    "scripts/_main.py": {"frameworks"},
}


def imports_of(path):
    """Each as the parts of its full name, wherever in the file it stands."""
    package = path.relative_to(PACKAGE.parent).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) - node.level + 1] if node.level else ()
            module = node.module.split(".") if node.module else ()
            yield from ([*start, *module, alias.name] for alias in node.names)


@pytest.fixture(scope="module")
def imports():
    """The parts of each importer's path in the package, and of what it imports."""
    paths = sorted(PACKAGE.glob("*/**/*.py"))
    return [(path.relative_to(PACKAGE).parts, name) for path in paths for name in imports_of(path)]


def test_each_python_package_imports_only_what_it_may(imports):
    strays = []
    for path, name in imports:
        allowed = {path[0], *MAY_IMPORT[path[0]], *WIRING.get("/".join(path), ())}
        if name[0] == "hotdesk" and name[1:] and name[1] not in allowed:
            strays.append((path, name))
    assert not strays


def test_only_adapters_import_frameworks(imports):
    outside = [(path, name) for path, name in imports if path[0] != "frameworks"]
    assert not [(path, name) for path, name in outside if name[0] in FRAMEWORK_PACKAGES]
    # That is imported only into a process in which the user's code has imported torch.
    users = {path[:2] for path, name in outside if name[0] == "torch"}
    assert users <= {("worker", "auto_batch"), ("worker", "batch_proof.py")}


def test_no_adapter_imports_what_is_private_to_the_worker_or_to_another(imports):
    assert not [
        (path, name)
        for path, name in imports
        if path[0] == "frameworks" and path[2:] and name[0] == "hotdesk"
        if name[2:3] != [path[1]] and any(part.startswith("_") for part in name[2:])
    ]
