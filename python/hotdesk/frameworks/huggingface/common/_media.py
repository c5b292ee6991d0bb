"""Media types, as both directions need them."""

from hotdesk.base.errors import HotdeskError

JSON = "application/json"


class BadRequest(HotdeskError):
    """The client's fault. It is told why, and the log gets no traceback."""


def parse(header: str) -> tuple[str, dict[str, str]]:
    """The type and the parameters of `Audio/WebM; codecs="opus"`, in lower case."""
    media_type, *parameters = header.lower().split(";")
    pairs = (parameter.partition("=") for parameter in parameters)
    return media_type.strip(), {name.strip(): value.strip(' \t"') for name, _, value in pairs}
