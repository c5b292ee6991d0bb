"""Reads the server's standard output and error from pipes, as a container's runtime does."""

import contextlib
import os
import threading

from soak.apps.effects import NOISE


class Collector:
    def __init__(self, process, on_output, log_path):
        """Gives standard output to `on_output`, and keeps standard error less the apps' noise."""
        self._log_path, self._partial_line = log_path, b""
        self._may_read = threading.Event()
        self._may_read.set()
        self._threads = [
            threading.Thread(target=self._read, args=each, daemon=True)
            for each in ((process.stdout, on_output), (process.stderr, self._keep))
        ]
        for thread in self._threads:
            thread.start()

    @contextlib.contextmanager
    def stalled(self):
        self._may_read.clear()
        try:
            yield
        finally:
            self._may_read.set()

    def finish(self):
        """Returns once every writer has ended, and all that they wrote has been read."""
        for thread in self._threads:
            thread.join()

    def _read(self, pipe, consume):
        with pipe:
            while self._may_read.wait() and (piece := os.read(pipe.fileno(), 1 << 20)):
                consume(piece)

    def _keep(self, piece):
        *lines, self._partial_line = (self._partial_line + piece).split(b"\n")
        noise = NOISE.encode()
        with self._log_path.open("ab") as log:
            log.writelines(line + b"\n" for line in lines if not line.endswith(noise))
