"""The files and functions that the tour and the page of internals name all exist."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SOURCE_FOLDERS = ROOT / "src", ROOT / "python/hotdesk"


@pytest.mark.parametrize("page", ["architecture.md", "internals.md"])
def test_each_path_exists(page):
    paths = re.findall(r"`(\w[\w/]*(?:\.[ch]|\.py|/))`", (ROOT / "docs" / page).read_text())
    assert len(paths) > 10
    assert not [
        path
        for path in paths
        if not any((folder / path).exists() for folder in (ROOT, *SOURCE_FOLDERS))
    ]


def test_each_function_exists():
    named = set(re.findall(r"`(\w+)\(\)`", (ROOT / "docs/architecture.md").read_text()))
    source = "".join(path.read_text() for path in ROOT.glob("src/**/*.c"))
    assert named
    assert not named - set(re.findall(r"(?m)^\w.*?(\w+)\(", source))
