"""Starts and stops. Each scenario here uses up a server."""

import contextlib
import os
import signal
import subprocess

from differential.uvicorn import watching
from differential.uvicorn.watching import (
    catch_up,
    close_of,
    connect,
    events,
    facets,
    journal,
    open_gate,
    outcome,
    outcome_of,
    story,
    tempt,
    wait_for,
    wait_for_event,
    websocket,
)
from harness import begin_reply, head, is_alive

_DETACHED = "pool job 0", "pool job 1", "pool job 2", "thread", "executor job"
_LOOPS = "a loop that an exception ends", "a loop that an event paces"


def _exit_status(client):
    return client.process.wait(watching.PATIENCE_S)


def _refuses_connections(client):
    try:
        connect(client).close()
    except ConnectionError:
        return True
    return False


def _order(client, *topics):
    """The topics, in the order of their last events."""
    last_first = [topic for topic, _, _ in reversed(journal(client)) if topic in topics]
    return list(dict.fromkeys(last_first))[::-1]


def busy(title, stop):
    """Stops a server with work of every kind under way, and lets that end kind by kind."""

    def scenario(client):
        with contextlib.ExitStack() as stack:

            def send(data):
                return stack.enter_context(connect(client, data))

            idle = send(head("/pid"))
            outcome(idle)
            running = send(head("/running"))
            upload = send(head("/upload", "Content-Length: 4", method="POST") + b"te")
            stream = begin_reply(send(head("/stream")))
            endless = send(head("/events"))
            peer = stack.enter_context(websocket(client, "/socket"))
            with connect(client, head("/abandoned")):
                wait_for_event(client, "abandoned request")
            for path in "/background", "/detach":
                client.request(path)
            for topic in "request", "event stream", "background task", "task":
                wait_for_event(client, topic)

            stop(client.process)
            wait_for(lambda: _refuses_connections(client))
            seen = {"an idle connection": outcome(idle)}
            upload.sendall(b"xt")
            seen["an upload"] = outcome(upload)
            # Neither of these may wait for the running request, which may be waiting for them.
            seen["an endless event stream"] = story(client, "event stream")
            seen["a WebSocket"] = [close_of(peer)[0], story(client, "socket")]
            seen["the event stream's client"] = outcome(endless)
            open_gate(client, "requests")
            seen["a request"] = outcome(running)
            seen["a stream"] = stream.read().decode()

        tempt()
        open_gate(client, "background")
        seen["a background task"] = story(client, "background task")
        seen["an abandoned request"] = story(client, "abandoned request")
        for gate in "exit", "loops":
            with contextlib.suppress(subprocess.TimeoutExpired):
                client.process.wait(watching.TEMPTATION_S)
            open_gate(client, gate)
        return {
            **seen,
            "the exit status": _exit_status(client),
            "the lifespan": [events(client, "lifespan"), events(client, "consumer")],
            "threads in loops": [events(client, topic) for topic in _LOOPS],
            "the order": _order(client, "request", "background task", "lifespan"),
            "pools and threads": [events(client, topic) for topic in _DETACHED],
            "a task that never ends": events(client, "task"),
            "exit handlers": _order(client, "pool job 2", "thread", "exit handler")[2:],
        }

    names = [
        *("an idle connection", "an upload", "an endless event stream", "a WebSocket"),
        *("the event stream's client", "a request", "a stream", "a background task"),
        *("an abandoned request", "the lifespan", "the order", "pools and threads"),
        *("a task that never ends", "threads in loops", "exit handlers", "the exit status"),
    ]
    return facets(title, scenario, names)


def second_signal(client):
    with connect(client, head("/held")) as connection:
        wait_for_event(client, "held")
        client.process.send_signal(signal.SIGINT)
        wait_for(lambda: _refuses_connections(client))
        client.process.send_signal(signal.SIGINT)
        _exit_status(client)
        reply = outcome(connection)
    return {
        "answered": reply[0] == 200 if isinstance(reply, list) else False,
        "lifespan": events(client, "lifespan"),
    }


def failed_start(client):
    return [
        _exit_status(client) > 0,
        "the app's own words" in client.log(),
        events(client, "lifespan"),
    ]


def serve_and_stop(number):
    def case(client):
        reply = client.request("/pid").status
        client.process.send_signal(number)
        return [reply, _exit_status(client), events(client, "lifespan")]

    return case


def slow_start(client):
    """No request reaches the app before its start-up is complete."""
    wait_for_event(client, "lifespan")
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ConnectionRefusedError):
            stack.enter_context(connect(client, head("/pid")))
        open_gate(client, "startup")
        wait_for(lambda: client.answers(["/pid"]))
    return [[topic, event] for topic, _, event in journal(client)[:3]]


def stop_during_start(client):
    wait_for_event(client, "lifespan")
    client.process.send_signal(signal.SIGINT)
    tempt()
    open_gate(client, "startup")
    return [_exit_status(client), events(client, "lifespan")]


def told_by_a_signal(number):
    def case(client):
        with connect(client, head("/until_told")) as connection:
            wait_for_event(client, "until_told")
            client.process.send_signal(number)
            status = outcome(connection)[0]
        _exit_status(client)
        return [status, events(client, "lifespan")]

    return case


def signal_to_the_worker(number):
    """As when an app stops itself with `os.kill(os.getpid(), ...)`."""

    def case(client):
        pid = catch_up(client)
        with connect(client, head("/held")) as connection:
            wait_for_event(client, "held")
            os.kill(pid, number)
            tempt()
            open_gate(client, "held")
            status = outcome(connection)[0]
        wait_for(lambda: not is_alive(pid))
        return [status, events(client, "lifespan", pid)]

    return case


def _workers(client):
    def started(count):
        wait_for(lambda: len(events(client, "lifespan.startup")) >= count)
        return events(client, "lifespan.startup")

    def pids_of(topic):
        return sorted(pid for its, pid, _ in journal(client) if its == topic)

    def ask_both(gate):
        with connect(client, head(f"/hold?{gate}")) as connection:
            wait_for_event(client, gate)
            other = outcome_of("/pid")(client)
            open_gate(client, gate)
            return other != outcome(connection)

    leaver, stayer = started(2)
    seen = {"a blocked worker is passed over": [ask_both("first")]}
    os.kill(leaver["pid"], signal.SIGINT)
    everyone = started(3)
    wait_for(lambda: not is_alive(leaver["pid"]))
    seen["a blocked worker is passed over"].append(ask_both("second"))
    seen["one worker's exit"] = {
        "runs its exit handlers alone": pids_of("exit handler") == [leaver["pid"]],
        "folders": [os.path.isdir(each["own"]["folder"]) for each in everyone],
        "children": [is_alive(each["own"]["child"]) for each in (stayer, everyone[2])],
    }
    client.process.send_signal(signal.SIGTERM)
    pids = sorted(each["pid"] for each in everyone)
    return {
        **seen,
        "the exit status": _exit_status(client),
        "one import each": pids_of("import") == pids,
        "what each has of its own": {
            name: len({each["own"][name] for each in everyone}) for name in leaver["own"]
        },
        "one folder for temporary files": len({each["tmp"] for each in everyone}) == 1,
        "at start-up": [each["alike"] for each in everyone],
        "at shutdown": [each["alike"] for each in events(client, "lifespan.shutdown")],
    }


WORKERS = facets(
    "workers",
    _workers,
    [
        *("one import each", "what each has of its own", "at start-up", "at shutdown"),
        *("a blocked worker is passed over", "one worker's exit", "the exit status"),
        "one folder for temporary files",
    ],
)
