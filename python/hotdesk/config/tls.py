"""hotdesk speaks no TLS, so whatever asks for it is refused rather than served in the clear."""

import os
import re
from typing import Any

from hotdesk.base.errors import UserError

REMEDY = (
    "End TLS in HAProxy, whose config `hotdesk balancer --certificate` prints "
    "(docs/security.md#tls)"
)


def refusal(setting: str) -> str:
    return f"TLS is not supported. Remove {setting}. {REMEDY}"


def is_on(value: Any) -> bool:
    return str(value).lower() not in ("none", "null", "~", "", "false", "no", "off", "0", "{}")


def is_asked_by(key: Any, value: Any) -> bool:
    """Returns whether an unknown key, perhaps misspelt or another server's, asks for TLS."""
    return bool(re.match(r"(?i)ssl|tls|https$|cert(ificate|_?file)", str(key))) and is_on(value)


def refuse_variables(server: str) -> None:
    """Refuses the variables that turn on TLS in `server`, such as UVICORN_SSL_CERTFILE."""
    for variable in f"{server}_SSL_CERTFILE", f"{server}_SSL_KEYFILE":
        if os.environ.get(variable):
            raise UserError(refusal(f"{variable} from the environment"))
