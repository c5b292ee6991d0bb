"""How fast large bodies go to a replica and come back."""

import os
import socket
import time
from statistics import median

from bench import _chart, _report
from bench._errors import BenchError
from bench._run import Figure, Run
from bench._servers import HOST, Server, Work

_SIZES_MIB = 1, 64
_TRIPS_MIN = 5


def _mib_per_s(server: Server, mib: int, seconds: float) -> float:
    """Of the median round trip. The client allocates nothing while it is timed."""
    body = os.urandom(mib << 20)
    request = b"POST / HTTP/1.1\r\nHost: bench\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
    answer = bytearray(len(body))
    trips_s: list[float] = []
    with socket.create_connection((HOST, server.port), 60) as client, client.makefile("rb") as file:
        while len(trips_s) < _TRIPS_MIN or sum(trips_s) < seconds:
            began = time.perf_counter()
            client.sendall(request)
            status = file.readline()
            while file.readline().strip():
                pass
            if b" 200 " not in status:
                raise BenchError(f"a body of {mib} MiB got {status!r}")
            count = file.readinto(answer)
            trips_s.append(time.perf_counter() - began)
            if count != len(body) or answer != body:
                raise BenchError(f"a body of {mib} MiB came back changed")
    return mib / median(trips_s)


def _measure(run: Run) -> None:
    def load(server: Server, _round: int) -> dict[str, float]:
        server.first_answer(b"{}")
        return {
            f"{mib} MiB": _mib_per_s(server, mib, 0.5 if run.quick else 1.5) for mib in _SIZES_MIB
        }

    for size, rates in run.sample(Work("echo"), load).items():
        _report.table(f"Echo of {size}, one connection: MiB/s each way", rates)
        _report.target("hotdesk / uvicorn", _report.over_best(rates, ["uvicorn"]), at_least=0.8)
        _chart.add(f"Bodies of {size}", rates, is_rate=True)


FIGURE = Figure(contenders=["hotdesk", "uvicorn"], measure=_measure)
