"""Each row of the table of settings is documented, and has one range for its flag and its key."""

import json
import os
import re

import pytest
from harness import ROOT
from hotdesk import frameworks, spec
from hotdesk.base.errors import UserError
from setting_rows import settings_table

NUMBERS = "integer", "number", "gpus", "size"


def bad_values(row):
    if row["type"] not in NUMBERS:
        return ["a\nb"]
    below = row["low"] - (1 if row["type"] in ("integer", "size") else 0.0001)
    return [below, row["high"] * 1.01 + 1, *[1.5] * (row["type"] in ("integer", "gpus"))]


def good_values(row):
    if row["type"] == "choice":
        return row["placeholder"].split("|")
    return [row["low"], row["high"] / (2 if row["type"] == "size" else 1)] * (
        row["type"] in NUMBERS
    )


def test_each_flag_and_key_is_in_the_docs():
    page = (ROOT / "docs/hotdesk-yaml.md").read_text()
    names = [row["key"] for row in settings_table() if row["level"]]
    names += [row["flag"] for row in settings_table() if row["flag"]]
    assert {"hang_timeout_s", "--hang-timeout"} <= set(names)
    assert not [name for name in names if f"`{name}`" not in page]


def test_each_flag_is_held_to_its_range(project):
    rows = [row for row in settings_table() if row["flag"] and row["type"] != "bool"]
    for row in rows:
        for value in bad_values(row):
            done = project.hotdesk("check", "absent.yaml", f"{row['flag']}={value}")
            assert done.returncode == 2 and f"error: {row['flag']} " in done.stderr, (row, value)
    ends = [f"{row['flag']}={value}" for row in rows for value in good_values(row)]
    for flags in ends, ends[::-1]:  # The last value of a flag is the one that counts.
        assert "there is no file" in project.hotdesk("check", "absent.yaml", *flags).stderr


def test_each_key_is_held_to_its_range(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    target = spec.Target(
        text="hotdesk.yaml", arguments={}, app_dir=os.getcwd(), name=None, route_prefix=None
    )

    def read(row, value):
        indent = "  " * (row["level"] == "deployment")
        text = f"apps:\n- target: main:app\n{indent}{row['key']}: {json.dumps(value)}"
        (tmp_path / "hotdesk.yaml").write_text(text)
        manifest = frameworks.read(target, settings_table())
        return (manifest.settings | manifest.apps[0].overrides[0].settings)[row["key"]]

    for row in (row for row in settings_table() if row["level"]):
        for value in good_values(row):
            assert read(row, value) == value
        for value in bad_values(row):
            with pytest.raises(UserError, match=re.escape(f"hotdesk.yaml:3: {row['key']} must be")):
                read(row, value)


def test_an_origin_in_the_file_is_checked(project):
    project.write("hotdesk.yaml", "allowed_origins: [ours.test]\napps: [target: main:app]")
    said = project.hotdesk("check", "hotdesk.yaml").stderr
    assert "hotdesk.yaml:1: allowed_origins must be" in said
