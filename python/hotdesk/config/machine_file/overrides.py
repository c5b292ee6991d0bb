"""The core now applies hotdesk.yaml's settings, so these pass the adapter's code through."""

from collections.abc import Callable
from typing import Any

from hotdesk.spec.adapter import Code


def strip(code: dict[str, Any]) -> dict[str, Any]:
    return code


def load(adapters_load: Callable[[dict[str, Any]], Code], code: dict[str, Any]) -> Code:
    return adapters_load(code)
