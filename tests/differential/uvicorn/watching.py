"""What the cases are made of: the app's journal, its gates, and a client's view of a socket."""

import contextlib
import functools
import http.client
import json
import socket
import struct
import time

import harness
from harness import head, read_reply
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect as connect_websocket

PATIENCE_S = harness.PATIENCE_S
# How long a server is given to do what it must not, such as cancel. No right answer depends on it.
TEMPTATION_S = 1.2


def wait_for(condition):
    return harness.wait_for(condition, PATIENCE_S)


def journal(client):
    """Each entry is a topic, a pid and an event."""
    path = client.folder / "journal"
    return list(map(json.loads, path.read_text().split("\n")[:-1])) if path.exists() else []


def events(client, topic, pid=None):
    return [event for its, by, event in journal(client) if its == topic and pid in (None, by)]


def wait_for_event(client, topic, event="began"):
    wait_for(lambda: event in events(client, topic))


def story(client, topic):
    """The topic's events once it has ended, or those so far if it never does."""
    with contextlib.suppress(AssertionError):
        wait_for(lambda: any(str(event).startswith("ended") for event in events(client, topic)))
    return events(client, topic)


def open_gate(client, gate):
    (client.folder / f"{gate}.open").touch()


def catch_up(client):
    """A round trip, after which the server has seen what other connections did before it."""
    return client.request("/pid").json()


def connect(client, data=b""):
    connection = socket.create_connection(("127.0.0.1", client.port), PATIENCE_S)
    connection.sendall(data)
    return connection


def reset(connection):
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.close()


def read_until(connection, text):
    seen = b""
    while text not in seen:
        seen += (piece := connection.recv(1))
        assert piece, seen


def outcome(connection, method="GET"):
    """A reply's status and body, or "cut" if it is not whole. A 500's words are the server's."""
    try:
        reply = read_reply(connection, method)
    except (ConnectionError, http.client.HTTPException):
        return "cut"
    return 500 if reply.status == 500 else [reply.status, reply.body.decode("latin-1")]


def outcome_of(path, *headers, method="GET", version="1.1"):
    def case(client):
        with connect(client, head(path, *headers, method=method, version=version)) as connection:
            return outcome(connection, method)

    return case


def websocket(client, path, **options):
    url = f"ws://127.0.0.1:{client.port}{path}"
    return connect_websocket(url, proxy=None, open_timeout=PATIENCE_S, **options)


def close_of(peer):
    """The code and the reason with which the server closes. 1006 stands for no close frame."""
    try:
        return {"a message": peer.recv(PATIENCE_S)}
    except ConnectionClosed as closed:
        return [closed.rcvd.code, closed.rcvd.reason] if closed.rcvd else [1006, ""]


def end_of_socket(path):
    def case(client):
        try:
            with websocket(client, path) as peer:
                return close_of(peer)
        except InvalidStatus as refusal:
            status = refusal.response.status_code
            return [status, refusal.response.body.decode()] if status == 401 else status

    return case


def tempt():
    time.sleep(TEMPTATION_S)


def facets(title, scenario, names):
    """A case for each of the things that one scenario finds out, so that each differs alone."""

    @functools.cache
    def play(client):
        try:
            return scenario(client)
        except Exception as error:
            return dict.fromkeys(names, {"the case raised": repr(error)})  # noqa: RUF024

    return {f"{title}: {name}": lambda client, name=name: play(client)[name] for name in names}
