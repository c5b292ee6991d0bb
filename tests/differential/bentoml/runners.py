"""The cases of the runners API, which both releases are asked."""

from differential import Difference, Run
from differential.bentoml.asking import (
    FORM,
    PICKLE,
    PROBES,
    form,
    png,
    request_id,
    sample,
    together,
)
from differential.client import http_case

_PREFLIGHT = {"Origin": "https://b.example", "Access-Control-Request-Method": "GET"}
_KINDS = "BadInput", "NotFound", "ServiceUnavailable", "InternalServerError", "ValueError"

_CASES = {
    **PROBES,
    "GET of an API": http_case("/scale"),
    "numpy through a batchable runner": http_case("/scale", [[1, 2], [3, 4]]),
    "batch mates get their own rows": together("/scale", [[n] * n for n in range(1, 7)]),
    "batch_dim, keywords and a tuple": together("/columns", [[[n, 1], [2, 3]] for n in range(4)]),
    "enforced shape": http_case("/pair", [1, 2, 3]),
    "any arguments, and a route": http_case("/v2/echo", {"a": "é"}),
    "JSON under another type": http_case("/v2/echo", b"[1]", {"Content-Type": "text/plain"}),
    "malformed JSON": http_case("/v2/echo", b"{"),
    "a runner from the model store": http_case("/stored_model", [1, -2]),
    "embedded and remote runners": http_case("/places", b"abc"),
    "asyncio.run in a runner": http_case("/own_loop", b""),
    "a runner's stream": http_case("/spell", "héllo".encode()),
    **{f"{kind} in a runner": http_case("/runner_fails", kind.encode()) for kind in _KINDS},
    **{f"{kind} in an API": http_case("/fails", kind.encode()) for kind in _KINDS},
    "pydantic": http_case("/patient", {"age": "4"}),
    "pydantic refuses": lambda client: client.request("/patient", {"age": "x"}).status,
    "None": http_case("/patient", {"age": 0}),
    "context and hooks": http_case("/context", b"", {"X-Yours": "y"}, show=["X-Mine", "X-Stamp"]),
    "file": http_case("/reverse", b"abc", {"Content-Type": "application/octet-stream"}),
    "image": lambda client: (
        client.request("/measure", png(3, 2), {"Content-Type": "image/png"}).text
    ),
    "multipart": http_case("/parts", form(note="n", file=("a.bin", "a/b", b"1234")), FORM),
    "pandas": http_case("/frame", [{"a": 1, "b": 2}, {"a": 3, "b": 4}]),
    "mounted ASGI": http_case("/asgi/hi"),
    "mounted WSGI": http_case("/wsgi/there"),
    "CORS, from a variable": http_case(
        "/scale", None, _PREFLIGHT, "OPTIONS", show=["Access-Control-Allow-Origin"]
    ),
    "request id": request_id("/pair", [1, 2]),
    "metrics": sample("bentoml_api_server_request_total", "/stored_model", '"200"'),
    "a runner's metrics": sample("bentoml_runner_request_total", "/own_loop", '"200"'),
    "pickle": http_case("/v2/echo", b"1", PICKLE),
}

RUN = Run(
    theirs=["python", "-m", "bentoml", "serve", ".", "--host=127.0.0.1", "--port={port}"],
    ours=["."],
    folder="runners",
    env={
        "BENTOML_CONFIG": "configuration.yml",
        "BENTOML_CONFIG_OPTIONS": "runners.batching.max_batch_size=100",
        "ORIGIN": "https://b.example",
    },
    ready=["/readyz"],
    cases={f"runners: {name}": case for name, case in _CASES.items()},
)

ON_PURPOSE = {
    "runners: pickle": Difference(
        [
            415,
            "application/json",
            f'[{{"error":"{PICKLE["Content-Type"]} is not allowed in main server"}}]',
        ],
        "The public port refuses pickles, whichever API is behind it",
    ),
}
