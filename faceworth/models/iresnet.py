"""The IResNet backbones of ArcFace, MagFace, AdaFace and CVLface, built from the names and shapes of their tensors."""

import re
from itertools import count, takewhile

import torch
from torch import nn

type State = dict[str, torch.Tensor]

# The names of a layout's stem, of its block's branch and shortcut, and of its head
_INSIGHTFACE_LAYOUT = (
    ("conv1", "bn1", "prelu"),
    ("bn1", "conv1", "bn2", "prelu", "conv2", "bn3"),
    ("downsample.0", "downsample.1"),
    ("bn2", "fc", "features"),
)
_ADAFACE_LAYOUT = (
    tuple(f"input_layer.{index}" for index in range(3)),
    tuple(f"res_layer.{index}" for index in range(6)),
    ("shortcut_layer.0", "shortcut_layer.1"),
    ("output_layer.0", "output_layer.3", "output_layer.4"),
)
ANCHOR_KEYS = ("layer1.0.prelu.weight", "body.0.res_layer.0.weight")  # One for each layout


class _Block(nn.Module):
    def __init__(self, branch: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.branch, self.shortcut = branch, shortcut

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return self.branch(values) + self.shortcut(values)


def build_iresnet(state: State) -> nn.Module:
    """Raises KeyError if a tensor is missing, and ValueError if a block has others, as with squeeze-and-excitation."""
    is_adaface = ANCHOR_KEYS[1] in state
    stem, branch, shortcut, head = _ADAFACE_LAYOUT if is_adaface else _INSIGHTFACE_LAYOUT
    layers, stages = (
        [_create_layer(state, name) for name in stem],
        ["body"] if is_adaface else [f"layer{n}" for n in range(1, 5)],
    )
    for stage in stages:
        for prefix in takewhile(lambda name: f"{name}.{branch[0]}.weight" in state, (f"{stage}.{n}" for n in count())):
            names = {key.removeprefix(f"{prefix}.").rpartition(".")[0] for key in state if key.startswith(f"{prefix}.")}
            if unknown_names := names - {*branch, *shortcut}:
                raise ValueError(f"{prefix}.{min(unknown_names)} is not part of a plain IResNet block")
            stride = 2 if shortcut[0] in names or re.search(r"\.0$", prefix) else 1
            strides = [1, 1, 1, 1, stride, 1]
            branch_layers = [_create_layer(state, f"{prefix}.{n}", s) for n, s in zip(branch, strides, strict=True)]
            shortcut_layers = [_create_layer(state, f"{prefix}.{n}", stride) for n in shortcut if n in names]
            subsampling = [nn.MaxPool2d(1, stride)] * (stride > 1)
            layers.append(_Block(nn.Sequential(*branch_layers), nn.Sequential(*shortcut_layers or subsampling)))
    normalization, linear = (_create_layer(state, name) for name in head[:2])
    output = _create_layer(state, head[2], batch_norm_type=nn.BatchNorm1d)
    return nn.Sequential(*layers, normalization, nn.Flatten(), linear, output)


def _create_layer(
    state: State, name: str, stride: int = 1, batch_norm_type: type[nn.BatchNorm1d | nn.BatchNorm2d] = nn.BatchNorm2d
) -> nn.Module:
    tensors = {key.removeprefix(f"{name}."): value for key, value in state.items() if key.startswith(f"{name}.")}
    layer: nn.Module
    if "running_mean" in tensors:
        layer = batch_norm_type(len(tensors["running_mean"]), affine="weight" in tensors)
    elif (weight := state[f"{name}.weight"]).dim() == 4:
        outputs, inputs, size, _ = weight.shape
        layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias="bias" in tensors)
    else:
        layer = (
            nn.PReLU(len(weight)) if weight.dim() == 1 else nn.Linear(weight.shape[1], len(weight), "bias" in tensors)
        )
    layer.load_state_dict(tensors)
    return layer
