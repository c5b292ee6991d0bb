"""What the reader makes of files, before any code runs: how they were saved, and what they ask."""

import os

import pytest
from hotdesk import frameworks, spec
from hotdesk.base.errors import UserError
from setting_rows import settings_table

MACHINE = "# Café\nport: 8100\nmemory: 2GB\napps:\n  - target: main:app\n    gpu_memory: 2Gi\n"
SERVE = "# Café\napplications:\n  - import_path: main:app\n"
CONFIGURATION = "# Café\napi_server:\n  http:\n    port: 3100\n"
BENTOFILE = "# Café\nservice: service:Hello\n"
PYPROJECT = '# Café\n[tool.bentoml.build]\nservice = "service:Hello"\n'


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "service.py").write_text("import bentoml")

    def read(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        text = "." if name.endswith(".toml") else name
        target = spec.Target(
            text=text, arguments={}, app_dir=os.getcwd(), name=None, route_prefix=None
        )
        return frameworks.read(target, settings_table())

    return read


def refusal(read, name, content):
    with pytest.raises(UserError) as caught:
        read(name, content)
    return str(caught.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_hotdesk_yaml_reads_the_same_from_windows(read, encoding):
    typed = MACHINE.replace("8100", '"8100"').replace("2GB", "2000 mb").replace(": ", ":\t")
    saved = typed.replace("\n", "\r\n").encode(encoding)
    assert read("hotdesk.yaml", saved) == read("hotdesk.yaml", MACHINE)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_another_encoding_is_refused_with_the_remedy(read, encoding):
    for text in MACHINE, MACHINE.replace("é", "e") + "\x1a":
        said = refusal(read, "hotdesk.yaml", text.encode(encoding))
        assert said.startswith("hotdesk.yaml") and "Save the file as UTF-8" in said


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("{a: http://x/y?z=1, b: why?, ? c : d}", {"a": "http://x/y?z=1", "b": "why?", "c": "d"}),
        ('{a: b\tc,\td: "e\\\tf"}', {"a": "b\tc", "d": "e\tf"}),
        ("\n    a: b\n     \t\n     \t# Blank lines.\n    c: d", {"a": "b", "c": "d"}),
        ("\n    a: |\t# Text.\n      b\n      \tc?\n", {"a": "b\n\tc?\n"}),
        ("{a: &x 1, b: &x 2, c: *x}", {"a": 1, "b": 2, "c": 2}),
    ],
    ids=["question marks", "tabs in values", "tabs in blank lines", "tabs in a block", "anchors"],
)
def test_valid_yaml_that_pyyaml_alone_refuses_is_read(read, arguments, expected):
    manifest = read("hotdesk.yaml", f"apps:\n- target: main:app\n  args: {arguments}")
    assert manifest.apps[0].template.code["arguments"] == expected


def test_a_control_character_gets_its_line(read):
    for encoding in "utf-8", "utf-16":
        said = refusal(read, "hotdesk.yaml", f"{MACHINE}\f".encode(encoding))
        assert said.startswith("hotdesk.yaml:7: YAML does not allow the character '\\x0c'")


def test_json_keeps_its_numbers_and_its_lines(read):
    text = '{\n\t"apps": [{"target": "main:app", "args": {"rate": 1e-5}}],\n\t"port": 1\n}'
    for saved in text, text.encode("utf-16"), text.replace("}],", "},],"):
        assert read("hotdesk.yaml", saved).apps[0].template.code["arguments"] == {"rate": 1e-5}
    assert "hotdesk.yaml:3: port must be" in refusal(
        read, "hotdesk.yaml", text.replace(" 1\n", "-1")
    )
    twice = text.replace('"port"', '"apps"')
    assert "hotdesk.yaml:3: 'apps' is already set" in refusal(read, "hotdesk.yaml", twice)


@pytest.mark.parametrize(
    "value", ["[" * 5000, '"\\UFFFFFFFF"', '"\\ud800"', "!!int x", "*absent"], ids=range(5)
)
def test_what_upsets_the_yaml_parser_gets_an_error_with_its_line(read, value):
    assert refusal(read, "hotdesk.yaml", f"{MACHINE}x-odd: {value}").startswith("hotdesk.yaml:7: ")


@pytest.mark.parametrize("size", ["2GB", "2Gi", "'2000000000'", "2e9"])
def test_serve_takes_memory_with_a_unit(read, size):
    options = f"    deployments: [{{name: A, ray_actor_options: {{memory: {size}}}}}]"
    assert read("serve.yaml", SERVE + options).apps


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_bentoml_configuration_is_recognised_from_windows(read, encoding):
    saved = CONFIGURATION.replace("\n", "\r\n").encode(encoding)
    assert read("configuration.yml", saved).http.port == 3100


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("bentofile.yaml", BENTOFILE.encode("cp1252"), "bentofile.yaml"),
        ("pyproject.toml", PYPROJECT.encode("utf-16"), "pyproject.toml"),
    ],
    ids=range(2),
)
def test_what_bentoml_could_not_read_is_explained(read, name, content, message):
    said = refusal(read, name, content)
    assert message in said and "UTF-8" in said


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("serve.yaml", SERVE + "http_options: {ssl_keyfile: k.pem}"),
        ("serve.yaml", SERVE + "http_options: {ssl_cert_file: c.pem}"),
        ("serve.yaml", SERVE + "ssl_certfile: c.pem"),
        ("hotdesk.yaml", MACHINE + "tls: {certificate: c.pem}"),
        ("hotdesk.yaml", MACHINE + "    ssl_certfile: c.pem"),
        ("c.yml", CONFIGURATION + "  ssl: {enabled: false, certfile: c.pem}"),
        ("c.yml", "services: {Hello: {ssl: {enabled: true}}}"),
    ],
    ids=range(7),
)
def test_a_file_that_asks_for_tls_is_refused(read, name, content):
    said = refusal(read, name, content)
    assert "TLS is not supported" in said and "hotdesk balancer --certificate" in said


def test_tls_that_is_switched_off_is_no_obstacle(read):
    assert read("c.yml", CONFIGURATION + "  ssl: {enabled: false, certfile: ~, version: 17}").apps
    assert read("hotdesk.yaml", MACHINE + "tls: false").apps


def test_bentomls_overrides_cannot_ask_for_tls(read, monkeypatch):
    monkeypatch.setenv("BENTOML_CONFIG_OPTIONS", "api_server.ssl.certfile=c.pem")
    assert "BENTOML_CONFIG_OPTIONS: TLS is not" in refusal(read, "c.yml", CONFIGURATION)


def test_nor_can_a_flag_or_a_variable(project):
    project.write("main.py", "async def app(scope, receive, send): pass")
    for flags, env in (["--ssl-certfile", "c.pem"], {}), ([], {"UVICORN_SSL_CERTFILE": "c.pem"}):
        assert "hotdesk balancer --certificate" in project.refuse("main:app", *flags, env=env)


@pytest.mark.parametrize(
    "line", ["api-key-file: keys", "api_key: secret", "api_key_file:", "    api_key_file: keys"]
)
def test_a_setting_that_only_looks_like_a_guard_is_refused(read, line):
    said = refusal(read, "hotdesk.yaml", MACHINE + line)
    assert "hotdesk.yaml:7: this api" in said and "secret" not in said.partition(":7:")[2]
