"""What an adapter may know of the server and its machine."""

import os

from hotdesk.base.errors import UserError
from hotdesk.worker import calls

gpu_count = 0  # How many GPUs the server may use. It is set before an adapter's `load`.


def scratch_folder() -> str:
    """Returns a folder that this server's processes share, and that is removed when it ends."""
    socket_path = calls.control_path() or ""
    if os.sep not in socket_path:
        raise UserError(
            "this app needs a folder that its replicas share, and hotdesk has none. Set "
            "HOTDESK_RUNTIME_DIR to one that only you can write to"
        )
    folder = f"{os.path.splitext(socket_path)[0]}.files"
    os.makedirs(folder, mode=0o700, exist_ok=True)
    return folder
