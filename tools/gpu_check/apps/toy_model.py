"""A model that computes nothing, and needs no library."""

from typing import Any

from tools.gpu_check.apps import served, simulated


class Model:
    def digest(self) -> str:
        return "toy"

    def break_context(self) -> None:
        simulated.run_kernel()


def build(arguments: dict[str, Any]) -> Any:
    return served.bind(Model, arguments)
