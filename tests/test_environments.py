"""An app's packages and archives. Every wheel, index and file server is made here."""

import contextlib
import functools
import http.server
import io
import os
import signal
import stat
import subprocess
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from textwrap import dedent
from types import SimpleNamespace

import pytest
from harness import HOTDESK, wait_for
from hotdesk.base.errors import UserError
from hotdesk.environments import archives, layers, requirements


def zipped(files, method=zipfile.ZIP_DEFLATED):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", method) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return content.getvalue()


def package(name, version, *needs, more=()):
    info = f"{name}-{version}.dist-info"
    fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    files = {
        f"{name}/__init__.py": f"VERSION = {version!r}",
        f"{info}/METADATA": "\n".join([*fields, *(f"Requires-Dist: {each}" for each in needs), ""]),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        **dict(more),
    }
    return {
        **files,
        f"{info}/RECORD": "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"]),
    }


class Files(http.server.SimpleHTTPRequestHandler):
    """A file server. With a folder for each package, it is an index too."""

    def do_GET(self):
        self.server.asked.append((self.path, self.headers.get("Authorization")))
        self.server.gate.wait()
        if special := self.server.special.get(self.path):
            self.wfile.write(special)
        elif self.server.etag and self.headers.get("If-None-Match") == self.server.etag:
            self.send_error(304)
        else:
            super().do_GET()

    def end_headers(self):
        if self.server.etag:
            self.send_header("ETag", self.server.etag)
        super().end_headers()

    def log_message(self, *_):
        pass


class Site(http.server.ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), functools.partial(Files, directory=folder))
        self.folder, self.url = folder, f"http://127.0.0.1:{self.server_port}"
        self.asked, self.special, self.gate = [], {}, threading.Event()
        self.etag = None
        self.gate.set()
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()

    def put(self, name, content):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_bytes(content)
        return f"{self.url}/{name}"

    def publish(self, name, version, *needs, **more):
        content = zipped(package(name, version, *needs, **more))
        return self.put(f"{name}/{name}-{version}-py3-none-any.whl", content)

    def stop(self):
        self.gate.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Stays quiet, since tests kill some clients."""


@pytest.fixture
def site(project, monkeypatch):
    """The only index, for a user who has `heavy` 2.0+cpu, which is on none, and `old` 1.0."""
    server = Site(project.scratch / "site")
    for name, text in {**package("heavy", "2.0+cpu"), **package("old", "1.0")}.items():
        project.write(f"theirs/{name}", text)
    for name in list(project.env):
        if name.startswith(("PIP_", "UV_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
            del project.env[name]
    env = {
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_INDEX_URL": server.url,
        "UV_NO_CONFIG": "1",
        "UV_HTTP_RETRIES": "0",
        "HOTDESK_INSTALL": "1",
        "HOTDESK_CACHE_DIR": "",
        "XDG_CACHE_HOME": str(project.path / "a cache"),
        "TMPDIR": str(project.scratch),
        "PYTHONPATH": str(project.path / "theirs"),
    }
    project.env.update(env)
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.syspath_prepend(project.path / "theirs")
    yield server
    server.stop()


def cached(project, pattern):
    return sorted(path.name for path in (project.path / "a cache/hotdesk/v1").glob(pattern))


def install(project, *lines, **more):
    """Returns the packages of the new layer."""
    parsed = requirements.parse(lines, where="here", folder=str(project.path), names={})
    wanted = requirements.Wanted(listing=parsed, source="here", folder=str(project.path), **more)
    found = layers.add(wanted, [])
    return sorted(name[:-10] for each in found for name in os.listdir(each) if "dist-info" in name)


HANDLER = """
    import heavy, old, toy

    class EndpointHandler:
        def __init__(self, path): ...
        def __call__(self, data):
            return [toy.VERSION, old.VERSION, heavy.__file__]
"""


def test_a_handler_gets_what_it_lacks_and_starts_again_with_no_index(project, site):
    site.publish("toy", "1.0", "heavy>=2", "old>=2")
    site.publish("old", "2.0")
    project.write("model/handler.py", HANDLER)
    project.write("model/requirements.txt", "toy\nheavy==2.0")
    theirs = sorted(project.path.glob("theirs/*/[!_]*"))
    answer = ["1.0", "2.0", str(project.path / "theirs/heavy/__init__.py")]

    first = project.serve("model")
    assert first.post("/", {"inputs": 1}).json() == answer
    assert "installing toy for" in first.log() and "installed old-2.0, toy-1.0" in first.log()
    assert sorted(project.path.glob("theirs/*/[!_]*")) == theirs

    site.stop()
    second = project.serve("model")
    assert second.post("/", {"inputs": 1}).json() == answer
    assert "install" not in second.log().replace(str(project.path), "")


SERVE = """
    import importlib.metadata, os, subprocess
    from ray import serve

    def build(args):
        @serve.deployment(ray_actor_options={"runtime_env": args.get("env")})
        def model(request):
            return eval(request.query_params["q"])
        return model.bind()
"""


def test_each_app_and_deployment_has_its_own_packages_and_archives(project, site):
    tool = {"toy-1.0.data/scripts/tool": "#!/bin/sh\necho tooled", "toy.pth": "toy/inside"}
    site.publish("toy", "1.0", "ray>=2", more={**tool, "toy/inside/by_pth.py": ""})
    for name, version in ("toy", "2.0"), ("extra", "1.0"), ("ray", "2.9"), ("needed", "1.0"):
        site.publish(name, version)
    source = project.write("source.py", SERVE).read_text()
    code = site.put("v1.zip", zipped({"repo-v1/main.py": source, "repo-v1/needs.txt": "toy==2"}))
    project.write("code/main.py", SERVE)
    project.write("needs.txt", "ray[serve]==2.9\ntoy==1")
    project.write("package.zip", zipped({"first/__init__.py": "", "first/json.py": "1 / 0"}))
    project.write("repo.zip", zipped({"repo/second.py": "", "__MACOSX/x": ""}))
    project.write(
        "serve.yaml",
        f"""
        applications:
        - name: file
          route_prefix: /file
          import_path: main:build
          runtime_env: {{working_dir: code, pip: needs.txt}}
          args: {{env: {{uv: {{packages: [extra], uv_pip_install_options: [--no-cache]}}}}}}
        - name: url
          route_prefix: /url
          import_path: main:build
          runtime_env:
            working_dir: {code}
            py_modules: [package.zip, repo.zip, {site.publish("third", "3.0", "needed")}]
          deployments:
          - name: model
            ray_actor_options:
              runtime_env:
                pip:
                  packages: ["-r ${{RAY_RUNTIME_ENV_CREATE_WORKING_DIR}}/needs.txt"]
                  pip_version: ==22.0.2
                  pip_install_options: [--disable-pip-version-check, --no-cache-dir]
        """,
    )
    server = project.serve("serve.yaml")

    def ask(app, expression):
        return server.get(f"/{app}?q={expression}").text

    assert ask("file", "__import__('toy').VERSION") == "1.0"
    assert ask("file", "__import__('extra').VERSION") == "1.0"
    assert ask("file", "__import__('by_pth').__name__") == "by_pth"
    assert ask("file", "subprocess.getoutput('tool')") == "tooled"
    assert ask("url", "__import__('toy').VERSION") == "2.0"
    for module in "first", "second", "third", "needed":
        assert ask("url", f"__import__('{module}').__name__") == module
    assert "needs.txt" in ask("url", "os.listdir()")
    assert not [path for path, _ in site.asked if path.startswith("/ray")]


def test_an_archive_that_the_code_names_is_part_of_its_version(project, site):
    url = site.put("data.zip", zipped({"text": "one"}))
    project.write("main.py", f"{dedent(SERVE)}\napp = build({{'env': {{'working_dir': {url!r}}}}})")
    server = project.serve("main:app")
    question = "/?q=open('text').read()"
    site.put("data.zip", zipped({"text": "two"}))
    (pid,) = server.replica_pids()
    os.kill(pid, signal.SIGKILL)
    assert server.get(question).text == "one"
    for outcome in "replaced", "unchanged":
        assert outcome in project.hotdesk("deploy", "main:app").stdout
        assert server.get(question).text == "two"


def test_check_and_balancer_install_only_when_asked(project, site):
    site.publish("toy", "1.0")
    project.write("handler.py", HANDLER)
    project.write("requirements.txt", "toy")
    del project.env["HOTDESK_INSTALL"]
    for command in ["check"], ["balancer", "--listen=127.0.0.1:1", "--node=127.0.0.1:2:3"]:
        refused = project.hotdesk(*command, ".")
        assert refused.returncode and "asks for toy, which is not installed" in refused.stderr
    assert not site.asked
    assert project.hotdesk("check", ".", env={"HOTDESK_INSTALL": "1"}).returncode == 0
    assert project.hotdesk("check", ".").returncode == 0


def test_uv_reads_what_powershell_saved(project, site):
    site.publish("toy", "1.0")
    project.write("handler.py", HANDLER.replace("heavy, old, toy", "heavy"))
    project.write("more.txt", "old")
    project.write("requirements.txt", "heavy\r\n-r more.txt\r\n".encode("utf-16"))
    assert project.hotdesk("check", ".", env={"HOTDESK_INSTALL": "0"}).returncode == 0

    project.write("handler.py", HANDLER)
    project.write("more.txt", "toy")
    assert "asks for toy" in project.refuse(".", env={"HOTDESK_INSTALL": "0"})
    assert not site.asked
    assert project.serve(".").post("/", {"inputs": 1}).json()[0] == "1.0"


def test_a_change_to_what_a_utf_16_file_includes_makes_a_new_layer(project, site):
    path = project.write("my needs.txt", "-r more.txt\r\n".encode("utf-16"))
    for version in "1.0", "2.0":
        site.publish("toy", version)
        project.write("more.txt", f"toy=={version}")
        layer = layers.for_file(path)["PYTHONPATH"].split(":")[0]
        assert Path(layer, f"toy-{version}.dist-info").exists()


def test_a_file_that_cannot_be_decoded_is_named(project, site):
    with pytest.raises(UserError, match=r"needs.txt.*UTF-8"):
        layers.for_file(project.write("needs.txt", "old  # café".encode("cp1252")))


def test_a_second_server_waits_for_an_install_and_takes_over_if_it_is_killed(project, site):
    site.publish("toy", "1.0")
    project.write("handler.py", HANDLER)
    project.write("requirements.txt", "toy")
    site.gate.clear()
    command = [HOTDESK, "check", "."]
    with subprocess.Popen(command, cwd=project.path, env=project.env) as first:
        try:
            wait_for(lambda: site.asked)
            second = project.start(".")
            second.wait_for_log("waiting for another process")
        finally:
            first.kill()
    site.gate.set()
    second.wait_until_ready()
    assert second.post("/", {"inputs": 1}).json()[0] == "1.0"
    assert cached(project, "layers/*.part") == []


def test_a_failure_is_explained_and_leaves_nothing(project, site):
    with pytest.raises(UserError, match=r"(?s)cannot install absent for here:.*absent was not f"):
        install(project, "absent")
    assert [name for name in cached(project, "layers/*") if not name.endswith(".lock")] == []
    with pytest.raises(UserError, match="Remove the option --target"):
        install(project, "absent", options=["--target", "elsewhere"])


def test_a_pin_is_installed_or_else_is_an_error(project, site, monkeypatch):
    site.publish("old", "2.0")
    assert install(project, "old==2", "heavy") == ["old-2.0"]
    site.special["/old/"] = b"HTTP/1.0 503 Down\r\n\r\n"
    with pytest.raises(UserError, match=r"(?s)cannot install.*old==3, but 1.0 is installed"):
        install(project, "old==3")

    monkeypatch.setenv("HOTDESK_INSTALL", "0")
    assert install(project, "old==2", "heavy") == ["old-2.0"]
    project.write("met.txt", "old<2\nabsent==1")
    project.write("unmet.txt", "old>=2")
    assert install(project, "old", "-c met.txt") == []
    for lines in ["old==3"], ["old", "-c unmet.txt"]:
        with pytest.raises(UserError, match=r"but 1.0 is installed. With HOTDESK_INSTALL=1"):
            install(project, *lines)


def test_pip_says_which_index_to_use(project, site, monkeypatch):
    """Whatever the outcome, uv reaches only this site, which is its proxy too."""
    site.publish("toy", "1.0")
    monkeypatch.delenv("PIP_INDEX_URL")
    monkeypatch.delenv("PIP_CONFIG_FILE")
    private = site.url.replace("//", "//me:secret@")
    project.write(
        "settings/pip/pip.conf",
        f"[install]\nindex-url = {private}\nextra-index-url =\nfind-links =\n"
        f"[global]\nindex-url = {site.url}/other\nquiet = 3",
    )
    env = {"XDG_CONFIG_HOME": str(project.path / "settings"), "HTTPS_PROXY": site.url}
    assert install(project, "toy", env=env) == ["toy-1.0"]
    assert ("/toy/", "Basic bWU6c2VjcmV0") in site.asked

    project.write("settings/pip/pip.conf", f"index-url = {private}")
    with pytest.raises(UserError, match="pip cannot tell its settings") as raised:
        install(project, "absent", env=env)
    assert "secret" not in str(raised.value)


def command_lines_naming(word):
    found = ""
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            found += text if word in (text := path.read_text(errors="replace")) else ""
    return found


def test_an_indexs_password_is_on_no_command_line_and_in_no_message(project, site):
    index = site.url.replace("//", "//secret@") + "/private"
    links = f"--find-links={site.url}/absent?key=secret"
    site.gate.clear()
    with ThreadPoolExecutor(1) as pool:
        failed = pool.submit(install, project, "toy", options=["--index-url", index, links])
        wait_for(lambda: site.asked)
        commands = command_lines_naming(str(project.path))
        site.gate.set()
    assert "--target" in commands and "secret" not in commands
    assert "/absent" in str(failed.exception()) and "secret" not in str(failed.exception())


BACKEND = """
    import pathlib, shutil

    def build_wheel(folder, *_):
        (wheel,) = pathlib.Path("ready").iterdir()
        return pathlib.Path(shutil.copy(wheel, folder)).name
"""


def test_a_local_project_is_built_again_once_its_source_has_changed(project, site):
    system = 'requires = []\nbuild-backend = "backend"\nbackend-path = ["."]'
    project.write("toy/pyproject.toml", f"[build-system]\n{system}")
    project.write("toy/backend.py", BACKEND)
    for text in "one", "two":
        files = package("toy", "1.0", more={"toy/text": text})
        wheel = project.write("toy/ready/toy-1.0-py3-none-any.whl", zipped(files, 0))
        os.utime(wheel, (0, 0))
        layer = layers.for_file(project.write("needs.txt", "./toy"))["PYTHONPATH"].split(":")[0]
        assert Path(layer, "toy/text").read_text() == text


def test_a_variable_that_chooses_a_version_is_followed(project, site):
    line = f"toy @ {site.url}/toy/toy-${{RELEASE}}-py3-none-any.whl"
    for version in "1.0", "2.0":
        site.publish("toy", version)
        assert install(project, line, env={"RELEASE": version}) == [f"toy-{version}"]


def test_what_hotdesk_needs_is_not_displaced(project, site):
    site.publish("toy", "1.0", "starlette<0.2")
    site.publish("starlette", "0.1")
    with pytest.raises(UserError, match="starlette>="):
        install(project, "toy")


def test_a_local_wheel_is_installed_again_once_it_has_changed(project, site):
    site.publish("extra", "1.0")
    name = "toy-1.0-py3-none-any.whl"
    project.write(name, zipped(package("toy", "1.0", "heavy")))
    assert install(project, f"./{name}") == ["toy-1.0"]
    project.write(name, zipped(package("toy", "1.0", "extra")))
    assert install(project, f"./{name}") == ["extra-1.0", "toy-1.0"]


def test_a_change_of_the_users_packages_needs_no_network(project, site):
    site.publish("toy", "1.0")
    install(project, "toy")
    site.stop()
    project.write("theirs/new-1.0.dist-info/METADATA", "Name: new\nVersion: 1.0")
    assert install(project, "toy") == ["toy-1.0"]


def test_a_home_that_cannot_be_written_to(project, site, monkeypatch):
    site.publish("toy", "1.0")
    project.write("a cache", "A file, since root may write to any folder.")
    assert install(project, "toy") == ["toy-1.0"]
    (fallback,) = project.scratch.glob("hotdesk-cache-*")
    fallback.chmod(0o777)
    with pytest.raises(UserError, match=r"cannot write to the cache.*HOTDESK_CACHE_DIR"):
        install(project, "toy")


def test_a_url_gives_what_it_has_now_or_an_error(site, capsys):
    url = site.put("a.zip", zipped({"one": ""})).replace("//", "//me:secret@") + "?key=secret"
    archives.fetch(url, token=None)
    assert site.asked[0] == ("/a.zip?key=secret", "Basic bWU6c2VjcmV0")

    site.put("a.zip", zipped({"two": ""}))
    os.utime(site.folder / "a.zip", (1, 1))  # As after a rollback.
    site.etag = '"two"'
    for _ in range(2):
        assert os.listdir(archives.fetch(url, token=None)) == ["two"]
    assert capsys.readouterr().err == f"hotdesk: downloading {site.url}/a.zip\n" * 2

    site.special["/a.zip?key=secret"] = b"HTTP/1.0 403 Forbidden\r\n\r\n"
    with pytest.raises(UserError, match=r"a.zip: 403 Forbidden.*The last download is in"):
        archives.fetch(url, token=None)
    site.stop()
    with pytest.raises(UserError, match=f"cannot download {site.url}/a.zip: .*refused"):
        archives.fetch(url, token=None)


def test_a_redirect_gets_no_token(site):
    site.put("a.zip", zipped({"one": ""}))
    site.special["/moved"] = b"HTTP/1.0 302 Found\r\nLocation: /a.zip\r\n\r\n"
    archives.fetch(f"{site.url}/moved", token="t")
    assert site.asked == [("/moved", "Bearer t"), ("/a.zip", None)]


@pytest.mark.parametrize(
    ("reply", "complaint"),
    [
        (b"404 Not Found\r\n\r\n", "cannot download .*: 404 Not Found"),
        (b"200 OK\r\n\r\n<html>", "must be a sound zip file"),
        (b"200 OK\r\nContent-Length: 9\r\n\r\nPK", "stopped before the end"),
        (b"200 OK\r\nContent-Length: 9000\r\n\r\nPK", "the limit for an archive"),
        pytest.param(b"200 OK\r\n\r\n" + bytes(9000), "the limit for an archive", id="endless"),
    ],
)
def test_a_bad_download(project, site, monkeypatch, reply, complaint):
    monkeypatch.setattr(archives, "DOWNLOAD_BYTES_MAX", 1000)
    site.special["/a.zip"] = b"HTTP/1.0 " + reply
    with pytest.raises(UserError, match=complaint):
        archives.fetch(f"{site.url}/a.zip", token=None)
    assert [name for name in cached(project, "archives/*") if not name.endswith(".lock")] == []


def test_a_download_that_takes_too_long(project, site, monkeypatch):
    monkeypatch.setattr(archives, "DOWNLOAD_S_MAX", 0)
    site.special["/a.zip"] = b"HTTP/1.0 200 OK\r\n\r\nPK"
    with pytest.raises(UserError, match="took over 0 s"):
        archives.fetch(f"{site.url}/a.zip", token=None)


@pytest.mark.parametrize(
    ("files", "complaint"),
    [
        ({"../out": ""}, "outside it"),
        ({"a\\..\\..\\out": ""}, "outside it"),
        ({"a": bytes(6000), "b": bytes(6000)}, "unpacks to over"),
        ({"a/b/c/d/e/f/g/h/i/j/k": ""}, "over 10 files"),
        ({"a/" * 65 + "b": ""}, "over 64 deep"),
        ({"a": "", "a/b": ""}, "cannot unpack"),
    ],
)
def test_a_bad_archive(project, site, monkeypatch, files, complaint):
    monkeypatch.setattr(archives, "UNPACKED_BYTES_MAX", 10_000)
    monkeypatch.setattr(archives, "FILES_MAX", 10)
    with pytest.raises(UserError, match=complaint):
        archives.unpack(str(project.write("a.zip", zipped(files))))
    assert [name for name in cached(project, "archives/*") if not name.endswith(".lock")] == []


def test_an_archive_leaves_room_on_the_disk(project, site, monkeypatch):
    usage = SimpleNamespace(free=archives.DISK_RESERVE_BYTES + 10_000)
    monkeypatch.setattr(archives.shutil, "disk_usage", lambda _: usage)
    with pytest.raises(UserError, match="would leave less than 256 MiB free"):
        archives.unpack(str(project.write("a.zip", zipped({"a": bytes(20_000)}))))


def link(name):
    entry = zipfile.ZipInfo(name)
    entry.external_attr = stat.S_IFLNK << 16
    return entry


def test_links_stay_links_and_programs_stay_programs(project, site):
    program = zipfile.ZipInfo("v2/run")
    program.external_attr = 0o104755 << 16
    content = zipped({link("current"): "v2", program: "text"})
    found = Path(archives.unpack(str(project.write("a.zip", content))), "current/run")
    assert (found.read_text(), stat.S_IMODE(found.stat().st_mode)) == ("text", 0o755)


def test_no_link_leads_out_of_an_archive(project, site):
    links = {"absolute": str(project.path), "up": "..", "here": ".", "chained": "here/.."}
    content = zipped({link(name): target for name, target in links.items()})
    assert os.listdir(archives.unpack(str(project.write("a.zip", content)))) == ["here"]


@pytest.mark.parametrize("entry", ["link/out", link("link/out")], ids=["file", "link"])
def test_nothing_is_written_through_a_link(project, site, entry):
    content = zipped({link("link"): str(project.path), entry: "x"})
    with pytest.raises(UserError, match="cannot unpack"):
        archives.unpack(str(project.write("a.zip", content)))
    assert not os.path.lexists(project.path / "out")
