"""Each folder uses only what docs/architecture.md says that it may."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PACKAGE = ROOT / "python/hotdesk"
NATIVE = "python/hotdesk/worker/native"

CORE = {"base", "policy", "http", "replica", "machine"}
# Our other folders, and the libraries beyond libc.
MAY_INCLUDE = {
    "src/base": set(),
    "src/policy": {"base"},
    "src/sim": {"base", "policy"},
    "src/http": {"base", "uv", "llhttp"},
    "src/replica": {"base", "uv", "jansson"},
    "src/machine": {"base", "uv"},
    "src/server": {*CORE, "uv", "jansson"},
    "src/cli": {*CORE, "server", "sim", "uv", "jansson", "llhttp"},
    NATIVE: {"base", "policy", "replica", "Python"},
}
LIBRARIES = {"uv", "llhttp", "jansson", "Python"}

# These give no clock, no file and no system call. sys/types.h has only types.
PURE_HEADERS = {
    *("assert", "errno", "float", "inttypes", "limits", "math", "stdarg", "stdbool", "stddef"),
    *("stdint", "stdlib", "string", "strings", "sys/types"),
}
IMPURE_CALLS = r"\b(getenv|s?rand(om)?|[dlm]rand48|system|exit)\("  # Those of stdlib.h.

FRAMEWORK = r"(?i)(?<![a-z])(ray|bento(ml)?|hugging ?_?face|torch|transformers)(?![a-z])"
# Help and advice speak to the user of their own tools.
HAS_ADVICE = {
    "src/cli/main.c",
    "src/cli/common/target.c",
    "src/cli/common/flags.c",
    "src/policy/advice/findings.c",
}
COMMENT_OR_STRING = r"""(?s)/\*.*?\*/|//[^\n]*|'(?:\\.|[^'\\])+'|"(?:\\.|[^"\\])*\""""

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


def c_files(folder):
    found = sorted((ROOT / folder).rglob("*.[ch]"))
    assert found
    return found


def includes_of(path):
    """Each as its opening mark and its name with no .h."""
    return re.findall(r'(?m)^#\s*include\s*([<"])(.*?)(?:\.h)?[>"]', path.read_text())


def reachable_from(path):
    """The file, and every header of ours that it brings in."""
    found = [path]
    for each in found:
        headers = (ROOT / "src" / f"{name}.h" for mark, name in includes_of(each) if mark == '"')
        found += [header for header in headers if header not in found]
    return found


def code_of(path, *, with_strings):
    def blank(found):
        return found[0] if with_strings and found[0][0] == '"' else " "

    return re.sub(COMMENT_OR_STRING, blank, path.read_text())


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


def test_each_folder_of_c_includes_only_what_it_may():
    assert {f"src/{each.name}" for each in (ROOT / "src").iterdir()} == MAY_INCLUDE.keys() - {
        NATIVE
    }
    strays = []
    for folder, allowed in MAY_INCLUDE.items():
        for path in c_files(folder):
            for mark, name in includes_of(path):
                first = name.partition("/")[0]
                is_ruled = first in LIBRARIES or (mark == '"' and "/" in name)
                if is_ruled and first not in {*allowed, Path(folder).name}:
                    strays.append(f"{folder}/{path.name}: {name}.h")
    assert not strays


def test_policy_and_the_simulator_can_reach_no_clock_and_make_no_system_call():
    paths = [*c_files("src/policy"), *c_files("src/sim")]
    strays = [
        f"{path.relative_to(ROOT)}: {name}.h"
        for path in {each for path in paths for each in reachable_from(path)}
        for mark, name in includes_of(path)
        if (name in ("base/log", "base/sink") if mark == '"' else name not in PURE_HEADERS)
    ]
    strays += [path for path in paths if re.search(IMPURE_CALLS, code_of(path, with_strings=False))]
    assert not strays


def test_the_c_names_no_framework():
    strays = []
    for path in *c_files("src"), *c_files(NATIVE):
        name = str(path.relative_to(ROOT))
        if found := re.search(FRAMEWORK, code_of(path, with_strings=name not in HAS_ADVICE)):
            strays.append(f"{name}: {found[0]}")
    assert not strays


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
