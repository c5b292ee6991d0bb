"""The wheel, built from the source archive and installed where nothing else is."""

import subprocess
import sys
import zipfile
from pathlib import Path

import harness
import pytest
from harness import ROOT

# One worker takes all of these, so that the wheel is built once.
pytestmark = [pytest.mark.plain, pytest.mark.xdist_group("wheel")]


def uv(*arguments):
    subprocess.run([Path(sys.executable).with_name("uv"), "--quiet", *arguments], check=True)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    downloaded = f"-Ccmake.define.HOTDESK_DEBIAN_ROOT={ROOT / 'build/debian'}"
    quick = "-Ccmake.build-type=None"  # The other tests run the optimised build.
    uv("build", "--python", sys.executable, "--out-dir", folder, downloaded, quick, ROOT)
    [path] = folder.glob("*.whl")
    return path


@pytest.fixture(scope="module")
def venv(wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("venv")
    uv("venv", "--python", sys.executable, folder)
    uv("pip", "install", "--python", folder, wheel)
    return folder


@pytest.fixture
def project(project, venv, monkeypatch):
    monkeypatch.setattr(harness, "HOTDESK", venv / "bin/hotdesk")
    return project


def names_in(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return [Path(name) for name in archive.namelist()]


def test_one_wheel_serves_every_python_from_3_10(wheel):
    assert "-cp310-abi3-" in wheel.name


def test_it_installs_one_package_and_no_c_source(wheel):
    names = names_in(wheel)
    assert {name.parts[0] for name in names if "dist-info" not in name.parts[0]} == {"hotdesk"}
    assert not [name for name in names if name.suffix in (".c", ".h", ".pyc")]


def test_it_carries_the_licences_of_what_it_links(wheel):
    licences = {name.name for name in names_in(wheel) if name.parent.name == "licenses"}
    assert licences == {"LICENSE", "LICENSE.jansson", "LICENSE.libuv", "LICENSE.llhttp"}


@pytest.mark.parametrize("binary", ["_bin/hotdesk", "worker/_native.abi3.so"])
def test_it_needs_no_library_but_libc(venv, binary):
    [path] = venv.glob(f"lib/*/site-packages/hotdesk/{binary}")
    lines = subprocess.check_output(["ldd", path], text=True).splitlines()
    needed = {line.split(".so")[0].strip() for line in lines if "=>" in line}
    assert needed <= {"libc", "libdl", "libm", "libpthread", "librt"}


def test_a_serve_app_runs_though_nothing_else_sees_a_ray(project, venv):
    project.write(
        "app.py",
        """
        import sys
        from ray import serve

        @serve.deployment
        def where(request):
            return sys.prefix

        app = where.bind()
        """,
    )
    assert project.serve("app:app").get().text == str(venv)

    probe = subprocess.run([venv / "bin/python", "-c", "import ray"], capture_output=True)
    assert b"No module named 'ray'" in probe.stderr


def test_a_handler_runs_on_the_declared_dependencies_alone(project):
    project.write(
        "handler.py",
        """
        class EndpointHandler:
            def __init__(self, path):
                pass

            def __call__(self, data):
                return data["inputs"][::-1]
        """,
    )
    assert project.serve(".").post("/", {"inputs": [1, 2]}).json() == [2, 1]
