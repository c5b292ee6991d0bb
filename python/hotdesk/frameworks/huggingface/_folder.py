"""Finding the handler in a model folder, without running it."""

import os
from dataclasses import asdict, dataclass, field

from hotdesk import spec
from hotdesk.base.errors import UserError


@dataclass(frozen=True, kw_only=True)
class Folder:
    """What the reader tells the template."""

    path: str  # Absolute.
    file_name: str
    class_name: str
    module_name: str
    route_prefix: str
    env: dict[str, str] = field(default_factory=dict)  # Puts its requirements in force.

    def template(self) -> spec.Template:
        return spec.Template(
            framework="huggingface",
            code=asdict(self),
            module=repr((self.path, self.file_name, self.module_name)),
            env={"HF_MODEL_DIR": self.path, **self.env},
        )


def find(target: str, *, route_prefix: str) -> Folder | None:
    """`target` is a folder, or the handler's file in it. None if there is no handler."""
    path = os.path.abspath(target)
    wanted = os.environ.get("HF_DEFAULT_PIPELINE_NAME") or "handler.py"
    if not os.path.isdir(path):
        path, wanted = os.path.split(path)
    elif wanted != "handler.py" and not os.path.isfile(os.path.join(path, wanted)):
        raise UserError(f"HF_DEFAULT_PIPELINE_NAME is {wanted!r}, but {path} has no such file")

    for file_name, class_name, module_name in (
        (wanted, "EndpointHandler", os.environ.get("HF_MODULE_NAME")),
        ("pipeline.py", "PreTrainedPipeline", None),
    ):
        if os.path.isfile(os.path.join(path, file_name)):
            stem = os.path.splitext(os.path.basename(file_name))[0]
            return Folder(
                path=path,
                file_name=file_name,
                class_name=class_name,
                # An odd name for a module, but pickles and logging configs may rely on it.
                module_name=module_name or f"{stem}.{class_name}",
                route_prefix=route_prefix,
            )

    return None
