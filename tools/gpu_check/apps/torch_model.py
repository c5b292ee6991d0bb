"""Real networks with seeded random weights: one on cuDNN, and one on cuBLAS."""

import hashlib
import os
from typing import Any

import torch
from torch import nn


class Model:
    def __init__(self, kind: str, device: str = "cuda", layers: int = 24) -> None:
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # cuBLAS is deterministic only with it.
        torch.use_deterministic_algorithms(True)
        torch.manual_seed(0)
        network, example = {"vision": _vision, "language": _language}[kind](layers)
        # The input stays on the device too, so that a wake has to bring it back.
        self._network, self._input = network.eval().to(device), example.to(device)
        self.digest()

    def digest(self) -> str:
        with torch.inference_mode():
            output = self._network(self._input).flatten()
        # Outputs that had overflowed or died away would be equal whatever the weights.
        assert output.isfinite().all() and output.std() > 1e-3
        return hashlib.sha256(repr(output.tolist()).encode()).hexdigest()

    def ruin(self) -> None:
        """On a GPU, an index that is out of range trips an assertion in the kernel."""
        table = torch.zeros(1, device=self._input.device)
        table.gather(0, torch.full((1,), 7, device=table.device)).item()


def _vision(layers: int) -> tuple[Any, Any]:
    """38 MB of weights a layer."""
    width = 1024
    blocks = [
        nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.GroupNorm(32, width), nn.GELU())
        for _ in range(layers)
    ]
    network = nn.Sequential(
        nn.Conv2d(3, width, 16, stride=16), *blocks, nn.AvgPool2d(14), nn.Conv2d(width, 1000, 1)
    )
    return network, torch.randn(1, 3, 224, 224)


def _language(layers: int) -> tuple[Any, Any]:
    """50 MB of weights a layer."""
    width, words = 1024, 8192
    blocks = [
        nn.TransformerEncoderLayer(width, 16, 4 * width, batch_first=True, norm_first=True)
        for _ in range(layers)
    ]
    network = nn.Sequential(
        nn.Embedding(words, width), *blocks, nn.LayerNorm(width), nn.Linear(width, 16)
    )
    return network, torch.randint(words, (1, 128))
