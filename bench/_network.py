"""A network namespace with only loopback, so that no peer can call out or be called."""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys
from typing import NoReturn

_UNSHARE = ["unshare", "--map-root-user", "--net"]

# From <linux/sockios.h> and <net/if.h>. Asking the kernel spares a dependency on iproute2.
_SIOCGIFFLAGS, _SIOCSIFFLAGS, _IFF_UP = 0x8913, 0x8914, 1
_IFREQ = struct.Struct("16sH22x")


def is_isolated() -> bool:
    """Even a new namespace can have tunnel devices, but they are down."""
    return not any(_flags(name) & _IFF_UP for _, name in socket.if_nameindex() if name != "lo")


def can_isolate() -> bool:
    if not shutil.which(_UNSHARE[0]):
        return False
    return subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode == 0


def execute_isolated(command: list[str]) -> NoReturn:
    sys.stdout.flush()
    os.execvp(_UNSHARE[0], [*_UNSHARE, *command])


def raise_loopback() -> None:
    if not (flags := _flags("lo")) & _IFF_UP:
        _ioctl(_SIOCSIFFLAGS, "lo", flags | _IFF_UP)


def _flags(interface: str) -> int:
    return _ioctl(_SIOCGIFFLAGS, interface, 0)


def _ioctl(request: int, interface: str, flags: int) -> int:
    with socket.socket() as handle:
        answer = fcntl.ioctl(handle, request, _IFREQ.pack(interface.encode(), flags))
    return int(_IFREQ.unpack(answer)[1])
