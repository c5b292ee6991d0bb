"""The entry point of the reader and of templates. The core's first message says which this is."""

import contextlib
import dataclasses
import os
import sys

from hotdesk import frameworks, spec
from hotdesk.base import errors, output
from hotdesk.worker import _control, _native

# When memory runs out, the kernel should kill a process that is loading before any replica that
# has state, and before the core. The core lowers a replica's score once it has loaded.
_OOM_SCORE_ADJUSTMENT = "1000"


def main() -> None:
    os.set_inheritable(_native.WIRE_FD, False)
    folder = sys.argv[2:]
    sys.argv[:] = ["hotdesk"]  # Drop our own arguments, which would upset a user's argparse.
    output.start()
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write(_OOM_SCORE_ADJUSTMENT)

    message, _ = _control.receive()
    try:
        if folder:
            try:
                os.chdir(folder[0])
            except OSError as error:
                raise errors.UserError(f"cannot work in {folder[0]}: {error.strerror}") from None
        if message["op"] == "read":
            manifest = frameworks.read(spec.Target(**message["target"]), message["known_settings"])
            _control.send(
                "manifest",
                version=spec.VERSION,
                warnings=errors.warnings,
                **dataclasses.asdict(manifest),
            )
        else:
            from hotdesk.worker.replica import _replica
            from hotdesk.worker.template import _template

            if launched := _template.run(message, frameworks.Loader):
                code, message, ring_fd = launched
                _replica.run(code, message, ring_fd=ring_fd)
    except BaseException as error:
        _control.fail(error)
    _control.exit_cleanly()
