"""A memory cgroup below this process's own, as a container would have. Version 1 or 2."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

from harness import wait_for


@dataclass(frozen=True)
class Group:
    folder: Path
    is_version_1: bool

    def join(self):
        """For `preexec_fn`."""
        (self.folder / "cgroup.procs").write_text("0")

    def count_kills(self):
        """Of processes that the kernel has killed for memory."""
        file = self.folder / ("memory.oom_control" if self.is_version_1 else "memory.events")
        return int(dict(map(str.split, file.read_text().splitlines()))["oom_kill"])


@contextlib.contextmanager
def limited_to(mebibytes):
    """Raises OSError where there is none to be had. On leaving, waits for its processes to end."""
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().split())
    is_version_1 = "memory" in own
    parent = f"memory{own['memory']}" if is_version_1 else f".{own.get('', '')}"
    folder = Path("/sys/fs/cgroup", parent, f"hotdesk-test-{os.getpid()}")
    folder.mkdir()
    try:
        # Opened so as not to be created: a folder that is no cgroup has no such file.
        limit = folder / ("memory.limit_in_bytes" if is_version_1 else "memory.max")
        with limit.open("r+") as file:
            file.write(str(mebibytes << 20))
        try:
            yield Group(folder, is_version_1)
        finally:
            wait_for(lambda: not (folder / "cgroup.procs").read_text())
    finally:
        folder.rmdir()
