"""Finding, weighing and ending all the processes of one server."""

import contextlib
import os
import re
import signal
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

_GRACE_S = 1  # All that a server leaves behind is in a folder that is then removed.
_STOP_S_MAX = 20


class _Process(NamedTuple):
    pid: int
    parent: int
    session: int
    started: int  # Tells it from a later process that is given the same id.


def pss_bytes(leader: int, *, with_files: bool = True) -> int:
    """Memory in all, with each shared page divided among the processes that map it."""
    field = "Pss" if with_files else "Pss_(?:Anon|Shmem)"
    total_kib = 0
    for process in _family(leader):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
            total_kib += sum(map(int, re.findall(rf"^{field}: +(\d+)", rollup, re.MULTILINE)))
    return total_kib * 1024


def cpu_s(leader: int) -> float:
    """The processor time that they have had. /proc would give it only to the nearest 10 ms."""
    total_s = 0.0
    for process in _family(leader):
        with contextlib.suppress(OSError):
            total_s += time.clock_gettime(~process.pid << 3 | 2)  # As clock_getcpuclockid() gives.
    return total_s


def stop(leader: subprocess.Popen[bytes]) -> None:
    """Asks a session leader to stop, and then kills whatever it has left."""
    family = _family(leader.pid)  # Taken first, since orphans lose their parent's id.
    try:
        leader.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            leader.wait(_GRACE_S)
    finally:
        left = family | _family(leader.pid)
        deadline = time.monotonic() + _STOP_S_MAX
        # Waiting for them keeps their dying out of the next server's figures.
        while (left := set(filter(_is_alive, left))) and time.monotonic() < deadline:
            for process in left:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process.pid, signal.SIGKILL)
            time.sleep(0.02)
        leader.wait()


def _family(leader: int) -> set[_Process]:
    """The leader's session, and descendants that have started sessions of their own."""
    living = [found for entry in Path("/proc").glob("[0-9]*") if (found := _read(int(entry.name)))]
    family: set[_Process] = set()
    added = {process for process in living if process.session == leader}
    while added:
        family |= added
        parents = {process.pid for process in added}
        added = {process for process in living if process.parent in parents} - family
    return family


def _is_alive(process: _Process) -> bool:
    now = _read(process.pid)
    return now is not None and now.started == process.started


def _read(pid: int) -> _Process | None:
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    if fields[0] == b"Z":
        return None
    return _Process(pid, parent=int(fields[1]), session=int(fields[3]), started=int(fields[19]))
