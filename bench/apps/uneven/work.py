import os
import time

REPLICAS = 3


def work(seconds: float) -> dict[str, float]:
    started = time.monotonic()
    time.sleep(seconds)
    return {"started": started, "ended": time.monotonic(), "pid": os.getpid()}
