"""Ten replicas of a 500 MB model on one GPU, as ten processes and then as threads of fewer."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from tools.gpu_check._nvml import Gpu
from tools.gpu_check._report import mebibytes, passed, require
from tools.gpu_check._server import Server

APP = "crowd"
REPLICAS = 10
PER_PROCESS = 1, 5, 10

_CLIENTS = 4 * REPLICAS


@dataclass(frozen=True)
class Figures:
    per_process: int
    digest: str
    host_bytes: int
    gpu_bytes: int


def measure(server: Server, gpu: Gpu, idle_bytes: int, per_process: int) -> Figures:
    """Once every replica has answered, since libraries load much of themselves at first use."""
    server.wait_until_ready()
    replicas = server.deployment(APP)["replicas"]
    awake = sum(replica["state"] == "awake" for replica in replicas)
    require(awake == REPLICAS, f"only {awake} of {REPLICAS} replicas fit; the log says why")
    processes = len({replica["pid"] for replica in replicas})
    require(processes == REPLICAS // per_process, f"they run in {processes} processes")

    digests: set[str] = set()
    with ThreadPoolExecutor(_CLIENTS) as clients:

        def all_have_answered() -> bool:
            digests.update(each["digest"] for each in clients.map(server.ask, ["/"] * _CLIENTS))
            return all(replica["requests"] for replica in server.deployment(APP)["replicas"])

        server.wait_for(all_have_answered, "every replica to answer")
    require(len(digests) == 1, f"at {per_process} a process, the replicas' answers differ")
    return Figures(per_process, digests.pop(), server.host_bytes(), gpu.used_bytes() - idle_bytes)


def compare(runs: list[Figures]) -> str:
    """Returns the table."""
    apart, *together = runs
    for run in together:
        where = f"at {run.per_process} a process"
        require(run.digest == apart.digest, f"{where}, the answer changes")
        require(run.host_bytes < apart.host_bytes, f"{where}, no host memory is saved")
    passed("threads", f"{REPLICAS} replicas give the same answer in less memory")

    rows = [("replicas_per_process", "host memory (PSS)", "GPU memory")]
    rows += [(str(r.per_process), mebibytes(r.host_bytes), mebibytes(r.gpu_bytes)) for r in runs]
    return "\n".join("".join(f"{cell:>21}" for cell in row) for row in rows)
