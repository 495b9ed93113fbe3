"""ResNet-50's logits in PyTorch, straight from timm's checkpoint: the reference for resnet50.py."""

import numpy as np
import torch
from torch.nn import functional


def logits(state: dict[str, np.ndarray], images: np.ndarray, depths: tuple[int, ...]) -> np.ndarray:
    tensors = {name: torch.tensor(value) for name, value in state.items()}

    def pair(x: torch.Tensor, conv: str, norm: str, stride: int = 1) -> torch.Tensor:
        weight = tensors[f"{conv}.weight"]
        x = functional.conv2d(x, weight, stride=stride, padding=weight.shape[-1] // 2)
        names = ("running_mean", "running_var", "weight", "bias")
        return functional.batch_norm(x, *(tensors[f"{norm}.{name}"] for name in names))

    x = pair(torch.tensor(images).permute(0, 3, 1, 2), "conv1", "bn1", 2).relu()
    x = functional.max_pool2d(x, 3, 2, padding=1)
    for stage, depth in enumerate(depths, 1):
        for index in range(depth):
            block, stride = f"layer{stage}.{index}", 2 if stage > 1 and index == 0 else 1
            hidden = pair(x, f"{block}.conv1", f"{block}.bn1").relu()
            hidden = pair(hidden, f"{block}.conv2", f"{block}.bn2", stride).relu()
            if index == 0:
                x = pair(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
            x = (pair(hidden, f"{block}.conv3", f"{block}.bn3") + x).relu()
    return functional.linear(x.mean((2, 3)), tensors["fc.weight"], tensors["fc.bias"]).numpy()
