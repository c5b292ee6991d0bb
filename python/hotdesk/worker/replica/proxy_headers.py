"""X-Forwarded-For and X-Forwarded-Proto, trusted from the same addresses as uvicorn trusts."""

import functools
import ipaddress
import os
from collections.abc import Awaitable, Callable

from hotdesk.base.errors import UserError
from hotdesk.spec.adapter import AsgiApp, Receive, Scope, Send

_HEADERS = frozenset({b"x-forwarded-for", b"x-forwarded-proto"})


def behind_proxy(app: AsgiApp) -> AsgiApp:
    is_trusted = _read_trust(os.environ.get("FORWARDED_ALLOW_IPS", "127.0.0.1"))

    def forwarded(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        for name, _ in scope["headers"]:
            if name in _HEADERS:
                if is_trusted(scope["client"][0]):
                    _apply(scope, is_trusted)
                break
        return app(scope, receive, send)

    return forwarded


def _read_trust(setting: str) -> Callable[[str], bool]:
    entries = [entry.strip() for entry in setting.split(",") if entry.strip()]
    if "*" in entries:
        return lambda _: True
    try:
        networks = [ipaddress.ip_network(entry, strict=False) for entry in entries]
    except ValueError as error:
        raise UserError(f"FORWARDED_ALLOW_IPS: {error}. List addresses or networks, or *") from None

    @functools.lru_cache(256)
    def is_trusted(host: str) -> bool:
        try:
            address = ipaddress.ip_address(host)
        except ValueError:
            return False
        return any(address in network for network in networks)

    return is_trusted


def _apply(scope: Scope, is_trusted: Callable[[str], bool]) -> None:
    hosts: list[str] = []
    for name, value in scope["headers"]:
        if name == b"x-forwarded-proto" and value in (b"http", b"https", b"ws", b"wss"):
            plain = "ws" if scope["type"] == "websocket" else "http"
            scope["scheme"] = f"{plain}s" if value in (b"https", b"wss") else plain
        elif name == b"x-forwarded-for":
            hosts += filter(None, map(str.strip, value.decode("latin-1").split(",")))
    if hosts:
        # Each proxy appends its peer, and only what a trusted proxy appended is reliable.
        scope["client"] = next((host for host in hosts[::-1] if not is_trusted(host)), hosts[0]), 0
