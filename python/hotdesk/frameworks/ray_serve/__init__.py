"""Ray Serve apps, with no Ray.

The reader turns a target into one `_plan.Plan` per app. A template puts `shim/`, our own `ray`
package, first on its path and imports the app through it. The shim only gives Ray's names to what
the modules here define, and none of them imports it.
"""

from typing import TYPE_CHECKING, Any

from hotdesk.frameworks.ray_serve.config._reading import read, template_for

if TYPE_CHECKING:
    from hotdesk.spec.adapter import Code

__all__ = ["import_module", "load", "read", "template_for"]


def import_module(code: dict[str, Any]) -> None:
    from hotdesk.frameworks.ray_serve import _loading
    from hotdesk.frameworks.ray_serve.config import _plan

    _loading.import_module(_plan.Plan.from_code(code))


def load(code: dict[str, Any]) -> "Code":
    from hotdesk.frameworks.ray_serve import _loading
    from hotdesk.frameworks.ray_serve.config import _plan

    return _loading.load(_plan.Plan.from_code(code))
