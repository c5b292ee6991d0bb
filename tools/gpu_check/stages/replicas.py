"""Ten replicas of a 500 MB model on one GPU, as ten processes and then as threads of fewer."""

import time
from concurrent.futures import ThreadPoolExecutor

from tools.gpu_check import _host_memory, _models, _processes
from tools.gpu_check._errors import require
from tools.gpu_check._server import Server
from tools.gpu_check._trial import Trial, mebibytes

_REPLICAS = 10
_PER_PROCESS = 1, 5, 10
_CLIENTS = 4 * _REPLICAS


def run(trial: Trial) -> None:
    digests: set[str] = set()
    apart_bytes, *together = (_measure(trial, count, digests) for count in _PER_PROCESS)
    trial.check("answers", len(digests) == 1, f"{len(digests)} distinct among all the replicas")
    trial.check(
        "threads",
        max(together) < apart_bytes,
        f"they take up to {mebibytes(max(together))} of the host, "
        f"and processes {mebibytes(apart_bytes)}",
    )


def _measure(trial: Trial, per_process: int, digests: set[str]) -> int:
    """Returns the host memory in use. Adds the replicas' answers to `digests`."""
    settings = {"replicas_per_process": per_process, "num_cpus": 0.3, "num_gpus": 0.1}
    app = _models.app(trial, "crowd", _models.language(10), replicas=_REPLICAS, **settings)
    host_before, began = _host_memory.settled_used_bytes(), time.monotonic()
    with trial.serve([app]) as server:
        ready_s = time.monotonic() - began
        deployment = server.deployment("crowd")
        awake = [each["pid"] for each in deployment["replicas"] if each["state"] == "awake"]
        why = deployment["waits_because"]
        require(len(awake) == _REPLICAS, f"only {len(awake)} of {_REPLICAS} replicas run: {why}")
        processes, blocker = len(set(awake)), deployment["not_forked_because"]
        trial.check(
            "processes",
            processes == _REPLICAS // per_process and not blocker,
            f"{processes}, " + (f"not forked because {blocker}" if blocker else "forked"),
        )
        digests |= _ask_all(trial, server)  # Libraries load much of themselves at first use.

        growth, pss = _host_memory.used_bytes() - host_before, None
        if _host_memory.divides_shared_pages():
            pids = server.pid, *_processes.descendants(server.pid)
            pss = sum(_host_memory.process_bytes(pid, "Pss") for pid in pids)
        trial.record(
            f"{per_process} a process",
            ready_s=ready_s,
            gpu_bytes=trial.gpu_bytes(),
            pss_bytes=pss,
            host_growth_bytes=growth,
        )
    return growth if pss is None else pss


def _ask_all(trial: Trial, server: Server) -> set[str]:
    digests: set[str] = set()
    with ThreadPoolExecutor(_CLIENTS) as clients:

        def all_have_answered() -> bool:
            # Were the requests quick, a few replicas would answer them all.
            answers = clients.map(server.ask, ["/crowd?work_s=0.05"] * _CLIENTS)
            digests.update(answer["digest"] for answer in answers)
            return all(replica["requests"] for replica in server.deployment("crowd")["replicas"])

        trial.deadline.wait_for(all_have_answered, "every replica to answer")
    return digests
