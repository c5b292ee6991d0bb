"""What the cases of both APIs are made of."""

import hashlib
import io
import json
from concurrent.futures import ThreadPoolExecutor

from differential.client import http_case
from harness import wait_for

FORM = {"Content-Type": "multipart/form-data; boundary=edge"}
PICKLE = {"Content-Type": "application/vnd.bentoml+pickle"}


def form(**fields):
    """A file is a tuple of its name, its type and its bytes."""
    body = b""
    for name, value in fields.items():
        head = f'--edge\r\nContent-Disposition: form-data; name="{name}"'
        if isinstance(value, tuple):
            head += f'; filename="{value[0]}"\r\nContent-Type: {value[1]}'
        content = value[2] if isinstance(value, tuple) else value.encode()
        body += f"{head}\r\n\r\n".encode() + content + b"\r\n"
    return body + b"--edge--\r\n"


def png(width, height):
    from PIL import Image

    Image.new("RGB", (width, height), "red").save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def together(path, bodies, *, ordered=True):
    def case(client):
        with ThreadPoolExecutor(len(bodies)) as pool:
            answers = list(pool.map(lambda body: http_case(path, body)(client), bodies))
        return answers if ordered else sorted(answers)

    return case


def digest_of(path):
    """A long JSON document, as its routes and a hash. BentoML lists some things in any order."""

    def settle(value):
        if isinstance(value, dict):
            return {key: settle(value[key]) for key in sorted(value)}
        return sorted(map(settle, value), key=str) if isinstance(value, list) else value

    def case(client):
        document = settle(client.request(path).json())
        return [list(document["paths"]), hashlib.sha256(json.dumps(document).encode()).hexdigest()]

    return case


def sample(name, *labels):
    """The one sample in /metrics of that name and with those labels, once it is above 0."""

    def find(client):
        for line in client.request("/metrics").text.splitlines():
            series, _, value = line.rpartition(" ")
            if series.startswith(f"{name}{{") and all(map(series.count, labels)) and float(value):
                return [sorted(series[len(name) + 1 : -1].split(",")), float(value)]

    return lambda client: wait_for(lambda: find(client), 10)


def request_id(path, body):
    """BentoML 1.1 writes it in decimal, and the class API in hexadecimal."""

    def case(client):
        ids = {client.request(path, body).headers["X-BentoML-Request-ID"] for _ in range(8)}
        return [len(ids), all(each.isdecimal() for each in ids)]

    return case


PROBES = {
    **{f"probe {path}": http_case(path) for path in ("/healthz", "/livez", "/readyz")},
    "probe by POST": http_case("/healthz", b""),
    "index": lambda client: [client.request("/").status, client.request("/").text[:15]],
    "docs.json": digest_of("/docs.json"),
    "unknown route": http_case("/nowhere", b""),
}
