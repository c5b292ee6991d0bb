"""What a client of a handler.py folder sees. One server answers all of these tests."""

import base64
import codecs
import io
import json
import wave

import pytest
from harness import Project, wait_for
from huggingface_hub import InferenceClient
from huggingface_hub.errors import BadRequestError
from PIL import Image

HANDLER = """
    import dataclasses, datetime, os, sys, threading, time
    import numpy as np
    from huggingface_inference_toolkit.logging import logger
    from PIL import Image

    @dataclasses.dataclass
    class Point:
        x: int

    RESULTS = {
        "text": "h\\u00e9",
        "numpy": [np.float32(0.5), np.arange(4).reshape(2, 2), np.arange(4).reshape(2, 2).T],
        "float32": [np.float32(0.1), np.array([[0.1, np.nan]], "f4"), np.bool_(True)],
        "odd": [Point(1), datetime.date(2024, 4, 17), float("nan"), (1, 2), None],
        "image": Image.new("RGBA", (3, 2), "red"),
        "nested image": {"images": [Image.new("RGB", (3, 2), "red")]},
        "labels": [[{"label": "POSITIVE", "score": 0.75}]],
        "bytes": b"x",
        "set": {1},
        "number keys": {1: 2},
    }

    class EndpointHandler:
        def __init__(self, path):
            self.path = path
            self.inside = 0

        def __call__(self, data):
            match data.get("inputs"):
                case Image.Image() as image:
                    return [{"label": f"{image.mode} {image.width}x{image.height}", "score": 1.0}]
                case bytes() as audio:
                    return {"text": audio.hex()}
                case str() as name if name in RESULTS:
                    return RESULTS[name]
                case "raise":
                    raise ValueError("no such language")
                case "exit":
                    sys.exit("giving up")
                case "stop":
                    next(iter(()))
                case "interrupt":
                    raise KeyboardInterrupt("no more")
                case "log":
                    return logger.info("a line of the handler's")
                case {"hold": gate}:
                    return self.hold(os.path.join(self.path, gate))
                case "crash once" if not os.path.exists(mark := f"{self.path}/crashed"):
                    open(mark, "w").close()
                    os._exit(1)
            return data

        def hold(self, gate):
            self.inside += 1
            open(f"{gate}.entered", "w").close()
            while not os.path.exists(gate):
                time.sleep(0.005)
            inside, self.inside = self.inside, self.inside - 1
            return {"inside": inside, "main": threading.current_thread() is threading.main_thread()}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with Project(tmp_path_factory.mktemp("model")) as project:
        project.write("handler.py", HANDLER)
        yield project


@pytest.fixture(scope="module")
def server(folder):
    return folder.serve(".", "--cpus", "4")


def picture(file_format, mode="RGB"):
    file = io.BytesIO()
    Image.new(mode, (4, 3)).save(file, file_format)
    return file.getvalue()


def sound():
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, 8000, 0, "NONE", ""))
        writer.writeframes(b"\1\2" * 8)
    return file.getvalue()


def error_of(reply):
    assert (reply.status, reply.headers["Content-Type"]) == (400, "application/json")
    assert list(reply.json()) == ["error"]
    return reply.json()["error"]


@pytest.mark.parametrize("path", ["/", "/predict", "/predict/"])
def test_the_handler_gets_the_whole_object(server, path):
    for body in {"inputs": [1], "extra": {"a": None}}, {"instances": [1]}:
        assert server.post(path, body).json() == body


def test_other_routes_are_refused_in_plain_text(server):
    assert (reply := server.get("/nowhere")).status == 404 and reply.text == "Not Found"
    assert (reply := server.get("/predict")).status == 405 and reply.headers["Allow"] == "POST"
    assert server.post("/health").status == 405
    assert server.request("HEAD", "/health").status == 200


@pytest.mark.parametrize(
    ("content_type", "encoding"),
    [
        ("application/json; charset=UTF-8", "utf-8"),
        ("Application/JSON;charset=utf-8", "utf-8"),
        ("application/json", "utf-8-sig"),
        ("application/x-www-form-urlencoded", "utf-8"),
        ("text/plain;charset=UTF-8", "utf-8"),
        (None, "utf-8-sig"),
    ],
)
def test_json_is_read_as_clients_send_it(server, content_type, encoding):
    headers = {"Content-Type": content_type} if content_type else {}
    reply = server.post("/", '\r\n {"inputs": "café"}\r\n'.encode(encoding), headers)
    assert reply.json() == {"inputs": "café"}


@pytest.mark.parametrize(
    ("content_type", "body", "complaint"),
    [
        ("application/json", b"", "not valid JSON"),
        ("application/json", b"{'inputs': 1}", "line 1 column 2"),
        ("application/json", codecs.BOM_UTF8 + b"{", "not valid JSON"),
        ("application/json", b'{"inputs": "caf\xe9"}', "not valid JSON in UTF-8"),
        ("application/json", '{"inputs": 1}'.encode("utf-16"), "not valid JSON in UTF-8"),
        pytest.param("application/json", b"[" * 100_000, "not valid JSON", id="deep"),
        ("application/json", b'{"input": 1}', '"inputs" key'),
        ("application/json", b'["inputs"]', '"inputs" key'),
        ("text/plain", b"hello", "text/plain is not supported"),
        ("multipart/form-data; boundary=x", b"--x--", "image/* or audio/*"),
        ("", b"hello", "Content-Type is missing"),
        ("image/png", b"hello", "not an image"),
        ("image/eps", b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "not an image"),
        pytest.param("image/bmp", picture("BMP")[:-9], "truncated", id="cut"),
        pytest.param("image/x-image", b"P4 20000 20000 ", "exceeds limit", id="huge"),
    ],
)
def test_a_bad_body_is_explained_and_leaves_no_traceback(server, content_type, body, complaint):
    reply = server.post("/", body, {"Content-Type": content_type})
    assert complaint in error_of(reply)
    assert f"{reply.headers['X-Request-ID']} failed" not in server.log()


@pytest.mark.parametrize("file_format", ["png", "jpeg", "tiff", "bmp", "gif", "webp"])
def test_an_image_arrives_in_rgb(server, file_format):
    for content_type in f"image/{file_format}", "image/x-image", "application/octet-stream":
        reply = server.post("/", picture(file_format, "L"), {"Content-Type": content_type})
        assert reply.json()[0]["label"] == "RGB 4x3"


def test_audio_arrives_undecoded(server):
    for content_type in "audio/x-wav", "audio/webm;codecs=opus", "audio/AMR-WB+":
        assert server.post("/", b"\0\1", {"Content-Type": content_type}).json() == {"text": "0001"}


def test_the_query_string_stands_in_for_parameters(server):
    path = "/?k=3&on=true&off=false&t=0.7&n=-1&s=a+b&empty="
    typed = {"k": 3, "on": True, "off": False, "t": "0.7", "n": "-1", "s": "a b", "empty": ""}
    assert server.post(path, {"inputs": 1}).json()["parameters"] == typed
    assert server.post(path, {"inputs": 1, "parameters": {}}).json()["parameters"] == {}


def test_results_are_compact_json(server):
    for name, expected in {
        "text": '"hé"',
        "numpy": "[0.5,[[0,1],[2,3]],[[0,2],[1,3]]]",
        "odd": '[{"x":1},"2024-04-17",null,[1,2],null]',
    }.items():
        reply = server.post("/", {"inputs": name})
        assert (reply.headers["Content-Type"], reply.text) == ("application/json", expected)

    encoded = server.post("/", {"inputs": "nested image"}).json()["images"][0]
    assert Image.open(io.BytesIO(base64.b64decode(encoded))).format == "PNG"


@pytest.mark.parametrize("name", ["bytes", "set", "number keys"])
def test_a_result_that_is_not_json_is_an_error(server, name):
    assert "cannot be sent as JSON" in error_of(server.post("/", {"inputs": name}))


@pytest.mark.parametrize(
    ("result", "accept", "expected"),
    [
        ("image", "image/png", "image/png"),
        ("image", "image/jpg", "image/jpeg"),
        ("image", "image/*", "image/png"),
        ("image", "image/png;q=0.5, image/webp", "image/webp"),
        ("image", "*/*", "application/json"),
        ("text", "application/json, text/plain, */*", "application/json"),
        ("text", "text/html, image/gif, image/jpeg, *; q=.2, */*; q=.2", "application/json"),
    ],
)
def test_accept_chooses_the_encoding(server, result, accept, expected):
    reply = server.post("/", {"inputs": result}, {"Accept": accept})
    assert (reply.status, reply.headers["Content-Type"]) == (200, expected)
    if expected.startswith("image/"):
        assert Image.open(io.BytesIO(reply.body)).get_format_mimetype() == expected


def test_what_cannot_be_sent_is_refused(server):
    assert "PIL image" in error_of(server.post("/", {"inputs": "text"}, {"Accept": "image/png"}))
    # The handler would raise if it were called.
    assert "audio/wav" in error_of(server.post("/", {"inputs": "raise"}, {"Accept": "audio/wav"}))


def test_an_exception_is_a_400_and_its_traceback_is_logged(server):
    reply = server.post("/", {"inputs": "raise"})
    assert error_of(reply) == "no such language"
    logged = server.wait_for_log(f"(?s){reply.headers['X-Request-ID']} failed.*?ValueError: no")[0]
    assert "handler.py" in logged and "_routes.py" not in logged
    assert error_of(server.post("/", {"inputs": "exit"})) == "giving up"
    assert error_of(server.post("/", {"inputs": "interrupt"})) == "no more"
    assert error_of(server.post("/", {"inputs": "stop"})) == ""


def test_the_toolkits_logger_is_there(server):
    assert server.post("/", {"inputs": "log"}).json() is None
    server.wait_for_log("INFO huggingface_inference_toolkit a line of the handler's")


def test_calls_take_turns_while_other_routes_answer(folder, server):
    calls = [
        server.later("POST", path, {"inputs": {"hold": "a"}}) for path in ["/", "/predict"] * 2
    ]
    wait_for((folder.path / "a.entered").exists)
    wait_for(lambda: server.deployment()["waiting"] == 3)
    assert server.get("/").text == server.get("/health").text == "Ok"
    assert server.get("/metrics").text == "inf_batch_current_size 1\ninf_queue_size 3\n"
    assert server.get("/nowhere").status == 404
    folder.write("a", "")
    assert [call.result().json() for call in calls] == [{"inside": 1, "main": False}] * 4


def test_a_call_whose_client_left_keeps_its_turn(folder, server):
    body = json.dumps({"inputs": {"hold": "b"}})
    head = f"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
    with server.connect((head + body).encode()):
        wait_for((folder.path / "b.entered").exists)
    second = server.later("POST", "/", {"inputs": {"hold": "b"}})
    wait_for(lambda: server.deployment()["waiting"] == 1)
    assert server.get("/nowhere").status == 404
    assert server.deployment()["waiting"] == 1
    folder.write("b", "")
    assert second.result().json()["inside"] == 1


def test_a_call_whose_replica_dies_runs_again_only_if_the_user_allows_it(folder, server):
    assert server.post("/", {"inputs": "crash once"}).status == 502
    (folder.path / "crashed").unlink()
    retrying = folder.serve(".", "--retries", "1")
    assert retrying.post("/", {"inputs": "crash once"}).json() == {"inputs": "crash once"}
    assert (folder.path / "crashed").exists()


def test_inference_client(folder, server):
    client = InferenceClient(f"http://127.0.0.1:{server.port}", token="hf_unchecked")
    assert client.text_classification("labels", top_k=1)[0].label == "POSITIVE"
    assert client.text_to_image("image").size == (3, 2)
    for image in folder.write("cat.jpg", picture("JPEG")), picture("PNG"):
        assert client.image_classification(image)[0].label == "RGB 4x3"
    for audio in folder.write("hello.wav", sound()), sound():
        assert client.automatic_speech_recognition(audio).text == sound().hex()
    with pytest.raises(BadRequestError, match="no such language"):
        client.text_classification("raise")


def test_an_audio_task_decodes_base64_when_there_are_parameters(folder):
    server = folder.serve(".", env={"HF_TASK": "automatic-speech-recognition"})
    assert server.post("/", {"inputs": "AAE=", "parameters": {}}).json() == {"text": "0001"}
    assert server.post("/", {"inputs": "AAE="}).json() == {"inputs": "AAE="}
    assert "base64" in error_of(server.post("/", {"inputs": "A E", "parameters": {}}))


def test_json_is_the_same_without_orjson(project, server):
    project.write("model/handler.py", HANDLER)
    project.write("hidden/orjson.py", "raise ImportError")
    without = project.serve("model", env={"PYTHONPATH": str(project.path / "hidden")})
    names = "text", "numpy", "float32", "odd", "nested image", "bytes", "set"
    for body in (*({"inputs": name} for name in names), codecs.BOM_UTF8 + b'{"inputs": [1.5]}'):
        ours, theirs = without.post("/", body), server.post("/", body)
        assert (ours.status, ours.text) == (theirs.status, theirs.text)
    assert "not valid JSON" in error_of(without.post("/", b'{"inputs": "\xff"}'))
    assert without.post("/", b'{"inputs": ' + b"[" * 1_000_000).status == 400
