"""The steps. Two apps each ask for the whole of one GPU, and so must take turns."""

import statistics
import time
from typing import Any

from tools.gpu_check._nvml import Gpu
from tools.gpu_check._report import mebibytes, passed, require
from tools.gpu_check._server import Server

APPS = "vision", "language"

_SWAPS_EACH = 3
_NOISE_BYTES = 64 << 20  # The driver keeps a little for itself.


def stop_and_see_freed(server: Server, gpu: Gpu, idle_bytes: int) -> None:
    status = server.stop()
    require(status == 0, f"the server's exit status was {status}")
    server.wait_for(
        lambda: gpu.used_bytes() <= idle_bytes + _NOISE_BYTES, "the GPU's memory to be freed"
    )


class Story:
    def __init__(self, server: Server, gpu: Gpu, idle_bytes: int) -> None:
        """`idle_bytes` is what was in use on the GPU before the server started."""
        self._server, self._gpu, self._idle_bytes = server, gpu, idle_bytes
        self._first: dict[str, Any] = {}
        self._cold_s: dict[str, float] = {}
        self._swaps_s: dict[str, list[float]] = {app: [] for app in APPS}

    def run(self) -> str:
        """Returns the table of times."""
        self._server.wait_until_ready()
        for app in APPS:
            self._place(app)
        self._see_parked(*APPS)
        for _ in range(_SWAPS_EACH):
            for app in APPS:
                self._swap_to(app)
        passed("wake", f"each app woke {_SWAPS_EACH} times, and kept its process")
        passed("answers", "after every wake, equal to the first bit for bit")
        times = self._times()
        self._ruin(APPS[-1])
        stop_and_see_freed(self._server, self._gpu, self._idle_bytes)
        passed("stop", "the GPU is as free as it was found")
        return times

    def _ask(self, app: str) -> tuple[Any, float]:
        began = time.monotonic()
        return self._server.ask(f"/{app}"), time.monotonic() - began

    def _replica(self, app: str, pid: int) -> Any:
        replicas = self._server.deployment(app)["replicas"]
        return next((replica for replica in replicas if replica["pid"] == pid), None)

    def _place(self, app: str) -> None:
        answer, self._cold_s[app] = self._ask(app)
        self._first[app] = answer
        wanted, replica = [self._gpu.uuid], self._replica(app, answer["pid"])
        require(answer["mask"] == wanted, f"{app} was given {answer['mask']}, not {wanted}")
        require(answer["gpus"] == wanted, f"{app} sees {answer['gpus']}, not {wanted}")
        require(replica and replica["gpus"] == wanted, f"/status has {replica} for {app}")
        again, _ = self._ask(app)
        require(again == answer, f"{app} gives unequal answers even when it is left awake")
        passed("placement", f"{app} runs on {self._gpu.uuid}, and sees no other GPU")

    def _see_parked(self, parked: str, awake: str) -> None:
        self._require_parked(parked)
        left, stays = map(self._measured_bytes, (parked, awake))
        used = self._gpu.used_bytes() - self._idle_bytes
        require(
            used < stays + left / 2,
            f"{parked} is parked, yet {mebibytes(used)} are in use, and {awake} takes only "
            f"{mebibytes(stays)}. Has another program started on this GPU?",
        )
        passed("park", f"{parked} gave up {mebibytes(left)}; the driver shows {mebibytes(used)}")

    def _measured_bytes(self, app: str) -> int:
        """A replica answers before the server has finished measuring it."""
        measured: int = self._server.wait_for(
            lambda: self._server.deployment(app)["gpu_bytes"], f"{app}'s GPU memory to be measured"
        )
        return measured

    def _require_parked(self, app: str) -> None:
        replica = self._replica(app, self._first[app]["pid"])
        require(
            replica and replica["state"] == "parked",
            f"{app} was not parked; the log says why. Parking needs driver 570 or later, and is "
            "used only where it is quicker than starting again, which --load-seconds slows",
        )

    def _swap_to(self, app: str) -> None:
        self._require_parked(app)
        answer, took_s = self._ask(app)
        first = self._first[app]
        require(answer["pid"] == first["pid"], f"{app} did not wake, and was started again")
        require(answer == first, f"{app} answers {answer} after a wake, but {first} before")
        self._swaps_s[app].append(took_s)

    def _ruin(self, app: str) -> None:
        error = self._server.ask(f"/{app}?ruin=1")["swallowed"]
        require(error, f"{app} could not ruin its CUDA context")
        answer, _ = self._ask(app)
        require(answer["pid"] != self._first[app]["pid"], f"{app} was not replaced after {error!r}")
        passed("ruin", f"{app} swallowed {error!r}, and was replaced before its next request")

    def _times(self) -> str:
        rows = [["app", "GPU memory", "start", "park", "wake", "first reply", "reply by swap"]]
        for app in APPS:
            measured = self._server.deployment(app)
            seconds = [measured[key] for key in ("start_s", "park_s", "wake_s")]
            seconds += self._cold_s[app], statistics.median(self._swaps_s[app])
            rows.append([app, mebibytes(measured["gpu_bytes"]), *(f"{s:.2f} s" for s in seconds)])
        return "\n".join(
            f"{name:<10}" + "".join(f"{cell:>15}" for cell in cells) for name, *cells in rows
        )
