"""Several nodes on loopback, behind HAProxy with the config that `hotdesk balancer` prints."""

import contextlib
import dataclasses
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from bench import _peers, _processes, _servers
from bench._servers import HOST, Server, Work
from tools import programs

NODES, REPLICAS_EACH = 4, 2


class Fleet:
    def __init__(self, work: Work, stack: contextlib.ExitStack) -> None:
        self._work, self._stack = work, stack
        self._ports = [(_servers.free_port(), _servers.free_port()) for _ in range(NODES)]
        self.nodes = [self._start_node(index) for index in range(NODES)]
        self.proxy = self._start_proxy()

    def replace(self, index: int) -> None:
        """Waits for a node to end, starts another on its ports, and waits for that to be ready."""
        self.nodes[index].process.wait()
        self.nodes[index] = self._start_node(index)

    def _start_node(self, index: int) -> Server:
        port, agent_port = self._ports[index]
        flags = [f"--replicas={REPLICAS_EACH}", f"--port={port}", f"--agent-port={agent_port}"]
        started = _servers.start("hotdesk", dataclasses.replace(self._work, flags=flags))
        node = dataclasses.replace(self._stack.enter_context(started), port=port)
        _servers.wait_for("a node", lambda: node.status_of("GET", "/-/healthz") == 200)
        return node

    def _start_proxy(self) -> Server:
        config = Path(self._stack.enter_context(tempfile.TemporaryDirectory())) / "haproxy.cfg"
        port, hotdesk = _servers.free_port(), _peers.programs("hotdesk") / "hotdesk"
        flags = [f"--node={HOST}:{node}:{agent}" for node, agent in self._ports]
        flags += [f"--listen={HOST}:{port}", f"--replicas={REPLICAS_EACH}"]
        command = [str(hotdesk), "balancer", f"bench.apps.{self._work.app}.serve:app", *flags]
        config.write_bytes(subprocess.check_output(command, cwd=_peers.ROOT))

        process = subprocess.Popen(
            [programs.find("haproxy"), "-db", "-q", "-f", config],
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._stack.callback(_processes.stop, process)
        proxy = Server("haproxy", port, process, time.monotonic())
        _servers.wait_for("HAProxy", lambda: proxy.status_of("GET", "/-/healthz") == 200)
        return proxy


@contextlib.contextmanager
def start(work: Work) -> Iterator[Fleet]:
    with contextlib.ExitStack() as stack:
        yield Fleet(work, stack)


def prepare(contenders: list[str]) -> None:
    programs.find("haproxy")
