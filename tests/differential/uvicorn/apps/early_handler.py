"""Sets a handler as it is imported. uvicorn calls that after the lifespan's shutdown."""

import signal
import sys

from journal import note
from lifespans import ordinary as app

__all__ = ["app"]


def on_signal(*_):
    note("lifespan", "the app's handler")
    sys.exit(0)


signal.signal(signal.SIGTERM, on_signal)
