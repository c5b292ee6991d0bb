"""Several nodes, and a real HAProxy in front of them with the config that hotdesk prints."""

import contextlib
import json
import re
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from harness import PATIENCE_S, free_port, read_to_end, request, wait_for
from programs import BARE_ENV, program
from puppet import TARGET


class Ports(NamedTuple):
    port: int
    agent_port: int


def ask(port, line):
    """Sends one agent check, and returns the answer."""
    connection = socket.create_connection(("127.0.0.1", port), timeout=PATIENCE_S)
    connection.sendall(line.encode())
    return read_to_end(connection).decode()


def write_apps(project, *apps):
    listed = [{"target": "puppet_app:app", "app_dir": TARGET[2], **app} for app in apps]
    project.write("hotdesk.yaml", json.dumps({"cpus": 8, "apps": listed}))


def start_node(project, *arguments, like=None, host="127.0.0.1"):
    """Starts a node on free ports, or on those of the node `like`."""
    port, agent_port = (like.port, like.agent_port) if like else (free_port(), free_port())
    flags = ["--host", host, "--port", str(port), "--agent-port", str(agent_port)]
    node = project.start(*arguments, *flags, port=port)
    node.agent_port = agent_port
    return node


def start_nodes(project, count, *arguments):
    nodes = [start_node(project, *arguments) for _ in range(count)]
    for node in nodes:
        node.wait_until_ready()
    return nodes


class Proxy:
    def __init__(self, project, nodes, *arguments):
        self.port, self.metrics_port = free_port(), free_port()
        self._pool = ThreadPoolExecutor(32)
        flags = [f"--node=127.0.0.1:{node.port}:{node.agent_port}" for node in nodes]
        flags += [f"--listen=127.0.0.1:{self.port}", f"--metrics=127.0.0.1:{self.metrics_port}"]
        printed = project.hotdesk("balancer", *arguments, *flags)
        assert printed.returncode == 0, printed.stderr
        config = project.write(f"{self.port}.cfg", printed.stdout)
        # With -dW, a warning about the config is an error.
        command = [program("haproxy"), "-db", "-dW", "-f", config]
        self.process = subprocess.Popen(command, cwd=project.path, env=BARE_ENV)

    def __enter__(self):
        def is_up():
            assert self.process.poll() is None
            with contextlib.suppress(OSError):
                return request(self.metrics_port, "GET", "/healthz").status == 200

        with contextlib.ExitStack() as stack:
            stack.push(self)
            wait_for(is_up)
            stack.pop_all()
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def get(self, path, headers=None):
        return request(self.port, "GET", path, None, headers)

    def later(self, method, path, body=None):
        return self._pool.submit(request, self.port, method, path, body)

    def connect(self, data):
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=PATIENCE_S)
        connection.sendall(data)
        return connection

    def metric(self, name, backend="app.default"):
        """Returns a metric's values for a backend, or for each of the backend's servers."""
        text = request(self.metrics_port, "GET", "/metrics").text
        pattern = rf'^haproxy_{name}{{proxy="{re.escape(backend)}".*}} (\d+)$'
        return [int(value) for value in re.findall(pattern, text, re.M)]

    def wait_for_metric(self, name, *values, **where):
        wait_for(lambda: self.metric(name, **where) == list(values))
