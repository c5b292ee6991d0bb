"""Ray Serve: a config file of several apps, and a script."""

import http.client
import json
from urllib.parse import quote

from harness import wait_for
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from differential import Difference, Run, Suite
from differential.client import http_case, json_case

SHOP = "/mirror/shop"
ID = {"X-Request-ID": "chosen"}
CORS = {"Origin": "http://localhost", "Access-Control-Request-Method": "POST"}
FORM = {"Content-Type": "multipart/form-data; boundary=B"}
UPLOAD = (
    b'--B\r\nContent-Disposition: form-data; name="note"\r\n\r\nhello\r\n'
    b'--B\r\nContent-Disposition: form-data; name="file"; filename="a.wav"\r\n\r\n'
    + bytes(200_000)
    + b"\r\n--B--\r\n"
)

RETURNED = (
    *("text", "empty text", "bytes", "bytearray", "none", "int", "float", "bool", "dict", "nan"),
    *("tuple", "set", "array", "float32", "numpy int", "pydantic", "dataclass", "object"),
    *("datetime", "other scalars", "exception", "frame", "series", "bytes in a dict"),
    *("binary in a dict", "json response", "stream", "generator", "raise", "http exception"),
)
LIFE = "order", "thread", "environment", "context", "core", "logger"
GRAPH = (
    *("types", "calls", "duplicate_names", "bound_twice", "awaited_twice", "response_as_argument"),
    *("failed_response_as_argument", "nested_response", "reference_as_argument"),
    *("handle_as_argument", "request_as_argument", "arrays", "error", "error_details"),
    *("error_two_deep", "unknown_method", "wrong_arguments", "called_directly"),
    *("result_on_the_loop", "result_on_a_thread", "result_times_out", "cancel", "stream"),
    *("stream_on_a_thread", "stream_fails", "generator_without_stream", "stream_without_generator"),
    *("batch", "batch_of_one", "batch_raises", "batch_of_wrong_length", "batch_generator"),
    *("batch_retuned", "batch_size_function", "multiplexed", "model_id", "own_deployment_by_name"),
    *("other_app", "absent_app", "status"),
)
SCRIPT = (
    *("options", "defaults", "func_or_class", "calling a deployment", "bad options"),
    *("context outside a replica", "before ray.init", "after serve.start", "serve.run"),
    *("globals travel", "classes travel", "errors travel", "a graph from a script"),
    *("a stream in a script", "ray.get of a response", "handles by name", "handles to nothing"),
    *("status of a running app", "a taken prefix", "a bad prefix", "not an app"),
    *("the same name replaces", "serve.delete", "deleting nothing", "a constructor fails"),
    *("status of a failed app", "serve.shutdown", "starting again", "run_many"),
)


def redirect(path):
    def case(client):
        reply = client.request(path)
        return [
            reply.status,
            reply.headers["Location"].removeprefix(f"http://127.0.0.1:{client.port}"),
        ]

    return case


def broken_stream(client):
    try:
        return client.request("/returns?kind=broken%20stream").text
    except http.client.IncompleteRead as cut:
        return ["cut after", cut.partial.decode()]


def made_up_id(client):
    reply = client.request("/mirror")
    made_up = reply.headers["X-Request-ID"]
    return [len(made_up), reply.json()["request id"] == made_up]


def schema(client):
    described = client.request(f"{SHOP}/openapi.json").json()
    item = described["paths"]["/items/{item}"]["get"]
    return [
        described["servers"],
        item["operationId"],
        [each["name"] for each in item["parameters"]],
    ]


def conversation(client):
    url = f"ws://127.0.0.1:{client.port}{SHOP}/talk?room=1"
    with connect(url, subprotocols=["chat"], proxy=None) as socket:
        heard = [socket.subprotocol, json.loads(socket.recv(10))]
        socket.send("é" * 3)
        heard.append(socket.recv(10).decode())
        socket.send("bye")
        try:
            socket.recv(10)
        except ConnectionClosed as closed:
            return [*heard, closed.rcvd.code, closed.rcvd.reason]


def client_closes(client):
    with connect(f"ws://127.0.0.1:{client.port}{SHOP}/talk", proxy=None) as socket:
        socket.recv(10)
        socket.close(4002)
    return wait_for(lambda: client.request(f"{SHOP}/closes").json(), 10)


def refused_socket(client):
    try:
        connect(f"ws://127.0.0.1:{client.port}{SHOP}/private", proxy=None).close()
    except InvalidStatus as refusal:
        return refusal.response.status_code


def full_queue(client):
    refused = [reply for reply in client.together(["/limits?sleep=1"] * 5) if reply.status != 200]
    return sorted({(reply.status, reply.text) for reply in refused})


def timeout(client):
    reply = client.request("/limits?sleep=60", None, ID)
    return [reply.status, reply.text, wait_for(lambda: client.request("/limits").json(), 10)]


CONFIG_CASES = {
    **{f"returns {kind}": http_case(f"/returns?kind={quote(kind)}") for kind in RETURNED},
    "returns response": http_case("/returns?kind=response", show=["x-pot"]),
    "returns redirect": redirect("/returns?kind=redirect"),
    "returns broken stream": broken_stream,
    "framing": http_case("/returns?kind=int", show=["Transfer-Encoding", "Content-Length"]),
    "healthz": http_case("/-/healthz"),
    "routes": http_case("/-/routes", parse=True),
    "no route": http_case("/nowhere"),
    "a prefix is whole segments": http_case("/mirrored"),
    "the request": http_case("/mirror/a%20b/%C3%A9?q=%C3%A9&q=2&empty=", "é".encode(), ID),
    "any method": http_case("/mirror/", b"", {**ID, "Cookie": "a=1; b=2"}, "DELETE"),
    "a chosen request id": http_case("/returns?kind=int", None, ID, show=["X-Request-ID"]),
    "a made-up request id": made_up_id,
    **{f"replica {ask}": json_case(f"/life?ask={ask}") for ask in LIFE},
    "def handlers are serial": lambda client: [
        reply.json() for reply in client.together(["/life?ask=overlap"] * 3)
    ],
    "the longest prefix wins": http_case(f"{SHOP}/"),
    "a slash is added": redirect(SHOP),
    "a slash is removed": redirect(f"{SHOP}/scope/"),
    "a route with no self": http_case(f"{SHOP}/free"),
    "parameters": http_case(f"{SHOP}/items/caf%C3%A9?count=2", None, {"X-Customer": "ada"}),
    "an invalid parameter": http_case(f"{SHOP}/items/jam?count=many"),
    "an HTTPException": http_case(f"{SHOP}/items/tea"),
    "an exception handler": http_case(f"{SHOP}/items/cake"),
    "an unhandled exception": http_case(f"{SHOP}/crash"),
    "a JSON body": http_case(f"{SHOP}/orders", {"item": "jam", "count": "3"}),
    "a background task": lambda client: wait_for(lambda: client.request(f"{SHOP}/chores").json()),
    "an invalid body": http_case(f"{SHOP}/orders", {"count": 3}),
    "a wrong method": http_case(f"{SHOP}/orders"),
    "an unknown path": http_case(f"{SHOP}/absent"),
    "an upload": http_case(f"{SHOP}/upload", UPLOAD, FORM),
    "middleware": http_case(
        f"{SHOP}/orders", None, CORS, "OPTIONS", show=["Access-Control-Allow-Origin"]
    ),
    "the scope and the lifespan": http_case(f"{SHOP}/scope"),
    "state from the lifespan": http_case(f"{SHOP}/state"),
    "a route added late": http_case(f"{SHOP}/late"),
    "def routes are parallel": lambda client: [
        reply.text for reply in client.together([f"{SHOP}/meet"] * 2)
    ],
    "numpy from a route": http_case(f"{SHOP}/numpy"),
    "events": http_case(f"{SHOP}/events"),
    "the schema": schema,
    "the docs": lambda client: f"{SHOP}/openapi.json" in client.request(f"{SHOP}/docs").text,
    "a WebSocket": conversation,
    "a WebSocket that the client closes": client_closes,
    "a WebSocket that is refused": refused_socket,
    **{f"graph {ask}": json_case(f"/graph?ask={ask}") for ask in GRAPH},
    "the model id header": json_case("/graph?ask=model_id", {"serve_multiplexed_model_id": "m"}),
    "the model id header with dashes": json_case(
        "/graph?ask=model_id", {"serve-multiplexed-model-id": "m"}
    ),
    "a full queue": full_queue,
    "a timeout": timeout,
}

SCRIPT_CASES = {
    **{f"script: {case}": json_case(f"/found?case={quote(case)}") for case in SCRIPT},
    "script: an ingress with models": http_case("/shout", {"text": "hey"}),
}

TEXT = "text/plain; charset=utf-8"
TYPED_500 = Difference([500, TEXT, "Internal Server Error"], "Ray's 500 has no Content-Type")

ON_PURPOSE = {
    "returns bytearray": Difference([200, "text/plain", "array"], "it is bytes like any other"),
    "returns generator": Difference([200, TEXT, "abc"], "it can only be meant as a stream"),
    "returns binary in a dict": TYPED_500,
    "returns raise": TYPED_500,
    "returns http exception": TYPED_500,
    "framing": Difference([200, "application/json", "7", None, "1"], "its length is known"),
    "replica thread": Difference(True, "on the main thread, code can set signal handlers"),
    "state from the lifespan": Difference(
        [200, "application/json", '"kept"'], "ASGI says that it reaches requests"
    ),
    "a route added late": Difference(
        [200, "application/json", '"kept"'], "the app is not copied when the class is decorated"
    ),
    "the model id header with dashes": Difference(
        [["m", ""]], "proxies drop headers whose names have underscores"
    ),
    "script: ray.get of a response": Difference(["first"], "scripts did this before Ray 2.10"),
}

SUITE = Suite(
    requirements=[
        *("ray[serve]==2.54.0", "fastapi==0.136.0", "protobuf==6.33.0"),
        *("numpy", "pandas", "python-multipart", "websockets"),
    ],
    env={"RAY_USAGE_STATS_ENABLED": "0"},
    # Without this file Ray asks cloud metadata addresses where it is, even with usage stats off.
    home={"ray_bootstrap_config.yaml": "{}"},
    runs={
        "config": Run(
            theirs=["serve", "run", "serve.yaml"],
            ours=["serve.yaml"],
            ready=[
                *("/returns?kind=int", "/mirror", "/life?ask=logger", f"{SHOP}/", "/limits"),
                "/graph?ask=batch_of_one",
            ],
            cases=CONFIG_CASES,
        ),
        "script": Run(
            theirs=["python", "script.py"],
            ours=["script.py"],
            ready=["/found?case=options"],
            cases=SCRIPT_CASES,
        ),
    },
    on_purpose=ON_PURPOSE,
)
