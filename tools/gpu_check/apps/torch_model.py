"""Real networks: one on cuDNN, one on cuBLAS, and a stack of matrices of any size."""

import hashlib
from typing import Any

import torch
from torch import nn

from tools.gpu_check.apps import served


class Model:
    def __init__(self, kind: str, device: str, layers: int, width: int) -> None:
        torch.backends.cudnn.deterministic = True
        torch.manual_seed(0)
        make = {"vision": _vision, "language": _language, "matrices": _matrices}[kind]
        network, example = make(layers, width, device)
        # The input stays on the device too, so that a wake has to bring it back.
        self._network, self._input = network.eval().to(device), example.to(device)
        self.digest()

    def digest(self) -> str:
        with torch.inference_mode():
            output = self._network(self._input).flatten()
            # Rounding could keep one wrong bit of a weight from the output, but not from these.
            weights = (each.detach().view(torch.int32) for each in self._network.parameters())
            sums = torch.stack([each.sum(dtype=torch.int32) for each in weights])
        # Outputs that had overflowed or died away would be equal whatever the weights.
        assert output.isfinite().all() and output.std() > 1e-3
        return hashlib.sha256(repr([output.tolist(), sums.tolist()]).encode()).hexdigest()

    def break_context(self) -> None:
        """On a GPU, an index that is out of range trips an assertion in the kernel."""
        table = torch.zeros(1, device=self._input.device)
        table.gather(0, torch.full((1,), 7, device=table.device)).item()


def _vision(layers: int, width: int, _: str) -> tuple[Any, Any]:
    """38 MB of weights a layer at a width of 1024. They are made on the host, as if read."""
    blocks = [
        nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.GroupNorm(32, width), nn.GELU())
        for _ in range(layers)
    ]
    network = nn.Sequential(
        nn.Conv2d(3, width, 16, stride=16), *blocks, nn.AvgPool2d(14), nn.Conv2d(width, 1000, 1)
    )
    return network, torch.randn(1, 3, 224, 224)


def _language(layers: int, width: int, _: str) -> tuple[Any, Any]:
    """50 MB of weights a layer at a width of 1024, also made on the host."""
    words = 8192
    blocks = [
        nn.TransformerEncoderLayer(width, 16, 4 * width, batch_first=True, norm_first=True)
        for _ in range(layers)
    ]
    network = nn.Sequential(
        nn.Embedding(words, width), *blocks, nn.LayerNorm(width), nn.Linear(width, 16)
    )
    return network, torch.randint(words, (1, 128))


def _matrices(layers: int, width: int, device: str) -> tuple[Any, Any]:
    """100 MB a layer at a width of 5000. They are made on the device, which takes no time."""
    network = nn.Sequential()
    for _ in range(layers):
        network.append(nn.Linear(width, width, bias=False, device=device))
        network.append(nn.LayerNorm(width, elementwise_affine=False))
    return network, torch.randn(1, width)


def build(arguments: dict[str, Any]) -> Any:
    return served.bind(Model, arguments)
