"""Text to image, by diffusers. It samples, so requests run one at a time."""

from typing import Any

from hotdesk.frameworks.huggingface.common._codec import BadRequest
from hotdesk.frameworks.huggingface.common._model import Model
from hotdesk.frameworks.huggingface.pipelines import task
from hotdesk.frameworks.huggingface.pipelines.task import Call, Parameters, Task, Work

_FIXED = {"num_images_per_prompt": 1, "output_type": "pil", "return_dict": True}


class Diffusion(Task):
    library = "diffusers"
    is_batchable = False

    def __init__(self, model: Model) -> None:
        import diffusers
        import torch

        dtype = torch.float32
        if model.dtype not in (None, "auto"):
            dtype = getattr(torch, str(model.dtype))
        elif task.device() == "cuda":
            dtype = torch.bfloat16 if torch.cuda.is_bf16_supported() else torch.float16
        pipeline = diffusers.AutoPipelineForText2Image.from_pretrained(
            model.path, torch_dtype=dtype
        )
        if isinstance(pipeline, diffusers.StableDiffusionPipeline):
            faster = diffusers.DPMSolverMultistepScheduler
            pipeline.scheduler = faster.from_config(pipeline.scheduler.config)
        self._scheduler = pipeline.scheduler
        others = getattr(self._scheduler, "compatibles", [])
        self._scheduler_classes = {cls.__name__: cls for cls in (*others, type(self._scheduler))}
        pipeline.set_progress_bar_config(disable=True)
        self._pipeline = pipeline.to(task.device())
        parts = [part for part in pipeline.components.values() if isinstance(part, torch.nn.Module)]
        self.network = torch.nn.ModuleList(parts)

    def models(self) -> list[Any]:
        return list(self.network)

    def plan(self, call: Call) -> Work:
        parameters = call.parameters
        if not isinstance(call.inputs, str):
            raise BadRequest('"inputs" must be one prompt, as a string')
        if isinstance(size := parameters.pop("target_size", None), dict):
            parameters.update(height=size.get("height"), width=size.get("width"))
        for key, value in _FIXED.items():
            if parameters.pop(key, None) not in (None, value):
                raise BadRequest(
                    f"a request may not change {key}: it gets one image. "
                    "Write a handler.py if you need more"
                )
        names = sorted(self._scheduler_classes)
        if parameters.get("scheduler") not in (None, *names):
            raise BadRequest(f"this model's schedulers are {', '.join(names)}. Name one of those")
        return Work(rows=[call.inputs], parameters=parameters, is_alone=True)

    def run(self, rows: list[Any], parameters: Parameters) -> list[Any]:
        import torch

        settings = dict(parameters)
        scheduler = self._scheduler
        if name := settings.pop("scheduler", None):
            scheduler = self._scheduler_classes[name].from_config(scheduler.config)
        self._pipeline.scheduler = scheduler
        if (seed := settings.pop("seed", None)) is not None:
            settings["generator"] = torch.Generator().manual_seed(int(seed))
        return [self._pipeline(prompt, **settings).images[0] for prompt in rows]
