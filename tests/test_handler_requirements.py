"""Requirements are read as people write them."""

import sys

import pytest
from hotdesk.base.errors import UserError
from hotdesk.environments import requirements


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    """Puts Toy_Model 1.2+cpu on the path, as if it had come from a repository of another name."""
    folder = tmp_path / "site" / "toy_model-1.2.dist-info"
    folder.mkdir(parents=True)
    (folder / "METADATA").write_text(
        "Name: Toy_Model\nVersion: 1.2+cpu\n"
        "Requires-Dist: pytest; extra == 'test'\nRequires-Dist: absent; extra == 'audio'\n"
    )
    (folder / "direct_url.json").write_text(
        '{"url": "https://git.invalid/team/toys.git", "vcs_info": {"vcs": "git"}}'
    )
    monkeypatch.syspath_prepend(folder.parent)


def compare(text):
    lines = requirements.parse(text.splitlines(), where="here", folder="", names={}).lines
    return requirements.Shortfall(lines, path=sys.path, folder="/app", provided=[])


def compare_file(path, content):
    path.write_bytes(content)
    return compare(f"-r {path}")


@pytest.mark.parametrize(
    "text",
    [
        "\n# A comment\n  toy.model == 1.2  # and another",
        "toy-model[test]>=1,<2",
        "absent; sys_platform == 'win32'",
        "toy-model==1.2 \\\n    --hash=sha256:00 \\\n    --hash=sha256:11\n    # via x",
        "--extra-index-url https://index.invalid/cpu\n-f wheels\n--pre",
        "git+https://git.invalid/team/toys.git#egg=toy-model",
        "git+https://git.invalid/team/absent.git ; sys_platform == 'win32'",
    ],
)
def test_what_is_met_needs_nothing(text):
    short = compare(text)
    assert short.missing == short.mismatched == []


@pytest.mark.parametrize(
    "line",
    [
        "toy-model==1.1",
        "toy-model @ git+https://git.invalid/team/anything.git@main",
        "git+https://git.invalid/team/toy-model.git@release/1",
        "git+ssh://git@git.invalid/team/toys",
        "-e git+https://git.invalid/team/anything#egg=toy_model",
        "https://files.invalid/toy_model-1.2%2Bcpu-py3-none-any.whl",
        "./wheels/toy-model-1.2.tar.gz",
    ],
)
def test_another_version_or_origin_is_told_from_what_is_missing(line):
    short = compare(line)
    assert not short.missing and len(short.mismatched) == 1


@pytest.mark.parametrize(
    "line", ["absent>=1", "toy-model[audio]", "git+https://git.invalid/absent.git", "-e ./absent"]
)
def test_what_is_missing_is_named(line):
    assert [name.split()[0] for name in compare(line).missing] == ["absent"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_from_windows(tmp_path, encoding):
    content = "absent\r\n# café\r\ntoy-model \\\r\n ==1.2\r\nlacking".encode(encoding)
    assert compare_file(tmp_path / "r.txt", content).missing == ["absent", "lacking"]


def test_a_constraint_binds_only_what_is_installed(tmp_path):
    (tmp_path / "limits.txt").write_text("toy-model==1.1\nabsent==1")
    short = compare_file(tmp_path / "r.txt", b"-c limits.txt")
    assert not short.missing and len(short.mismatched) == 1


def test_an_include_may_name_a_variable(tmp_path, monkeypatch):
    (tmp_path / "cpu.txt").write_text("absent")
    monkeypatch.setenv("DEVICE", "cpu")
    assert compare_file(tmp_path / "r.txt", b"-r ${DEVICE}.txt").missing == ["absent"]


def test_an_included_url_is_never_taken_as_met():
    assert compare("-r https://files.invalid/more.txt").mismatched


def test_includes_are_relative_to_their_file(tmp_path):
    (tmp_path / "more").mkdir()
    (tmp_path / "more/a.txt").write_text("--requirement=b.txt")
    (tmp_path / "more/b.txt").write_text("absent")
    assert compare_file(tmp_path / "r.txt", b"-r more/a.txt").missing == ["absent"]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"toy-model\ntorch=2.1", "r.txt:2: 'torch=2.1' is not a requirement"),
        (b"pip install torch", "r.txt:1: 'pip install torch' is not a requirement"),
        (b"-r gone.txt", "gone.txt: No such file"),
        (b"-r r.txt", "includes itself"),
        pytest.param(b"#" * (requirements.FILE_BYTES_MAX + 1), "over 4 MiB", id="large"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, content, complaint):
    with pytest.raises(UserError) as raised:
        compare_file(tmp_path / "r.txt", content)
    assert complaint in str(raised.value)
