"""The IResNet backbones of ArcFace, MagFace, AdaFace and CVLface, built from the names and shapes of their tensors."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn

type State = dict[str, torch.Tensor]

_STRIDED_BRANCH_INDEX = 4  # Of a branch's second convolution


@dataclass(frozen=True)
class _Layout:
    """The layer names that one implementation of the IResNet uses."""

    anchor_key: str  # A tensor that only this layout has
    stem: tuple[str, ...]
    stages: tuple[str, ...]
    branch: tuple[str, ...]  # Within a block
    shortcut: tuple[str, ...]  # Within a block
    head: tuple[str, str, str]  # A batch norm, the linear layer, and its batch norm


_INSIGHTFACE_LAYOUT = _Layout(
    anchor_key="layer1.0.prelu.weight",
    stem=("conv1", "bn1", "prelu"),
    stages=("layer1", "layer2", "layer3", "layer4"),
    branch=("bn1", "conv1", "bn2", "prelu", "conv2", "bn3"),
    shortcut=("downsample.0", "downsample.1"),
    head=("bn2", "fc", "features"),
)
_ADAFACE_LAYOUT = _Layout(
    anchor_key="body.0.res_layer.0.weight",
    stem=tuple(f"input_layer.{index}" for index in range(3)),
    stages=("body",),
    branch=tuple(f"res_layer.{index}" for index in range(6)),
    shortcut=("shortcut_layer.0", "shortcut_layer.1"),
    head=("output_layer.0", "output_layer.3", "output_layer.4"),
)
ANCHOR_KEYS = (_INSIGHTFACE_LAYOUT.anchor_key, _ADAFACE_LAYOUT.anchor_key)


class _Block(nn.Module):
    def __init__(self, branch: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.branch = branch
        self.shortcut = shortcut

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        """Return the residual sum."""
        return self.branch(values) + self.shortcut(values)


def select_tensors(state: State, prefix: str) -> State:
    """Return the tensors whose names start with `prefix`, with the prefix removed."""
    return {name.removeprefix(prefix): tensor for name, tensor in state.items() if name.startswith(prefix)}


def build_iresnet(state: State) -> nn.Module:
    """Return the network that has the tensors of `state`.

    Raises:
        KeyError: If a tensor is missing.
        ValueError: If a block has other layers, as with squeeze-and-excitation.
    """
    layout = _ADAFACE_LAYOUT if _ADAFACE_LAYOUT.anchor_key in state else _INSIGHTFACE_LAYOUT
    stem = [_create_layer(state, name) for name in layout.stem]
    blocks = [_create_block(state, name, layout) for name in _list_block_names(state, layout)]
    input_norm_name, linear_name, output_norm_name = layout.head
    input_norm = _create_layer(state, input_norm_name)
    linear = _create_layer(state, linear_name)
    output_norm = _create_layer(state, output_norm_name, batch_norm_type=nn.BatchNorm1d)
    return nn.Sequential(*stem, *blocks, input_norm, nn.Flatten(), linear, output_norm)


def _list_block_names(state: State, layout: _Layout) -> Iterator[str]:
    for stage in layout.stages:
        index = 0
        while f"{stage}.{index}.{layout.branch[0]}.weight" in state:
            yield f"{stage}.{index}"
            index += 1


def _create_block(state: State, block_name: str, layout: _Layout) -> nn.Module:
    layer_names = {key.rpartition(".")[0] for key in select_tensors(state, f"{block_name}.")}
    unknown_names = layer_names - {*layout.branch, *layout.shortcut}
    if unknown_names:
        raise ValueError(f"{block_name}.{min(unknown_names)} is not part of a plain IResNet block")
    halves_resolution = layout.shortcut[0] in layer_names or block_name.endswith(".0")
    stride = 2 if halves_resolution else 1

    branch = []
    for index, name in enumerate(layout.branch):
        layer_stride = stride if index == _STRIDED_BRANCH_INDEX else 1
        branch.append(_create_layer(state, f"{block_name}.{name}", layer_stride))
    shortcut = [_create_layer(state, f"{block_name}.{name}", stride) for name in layout.shortcut if name in layer_names]
    if halves_resolution and not shortcut:
        shortcut.append(nn.MaxPool2d(1, stride))
    return _Block(nn.Sequential(*branch), nn.Sequential(*shortcut))


def _create_layer(
    state: State, name: str, stride: int = 1, batch_norm_type: type[nn.BatchNorm1d | nn.BatchNorm2d] = nn.BatchNorm2d
) -> nn.Module:
    """Return the layer `name` with its weights. Its tensors determine its type."""
    tensors = select_tensors(state, f"{name}.")
    layer: nn.Module
    if "running_mean" in tensors:
        layer = batch_norm_type(len(tensors["running_mean"]), affine="weight" in tensors)
    else:
        layer = _create_weighted_layer(state[f"{name}.weight"], stride, has_bias="bias" in tensors)
    layer.load_state_dict(tensors)
    return layer


def _create_weighted_layer(weight: torch.Tensor, stride: int, has_bias: bool) -> nn.Module:
    if weight.dim() == 1:
        return nn.PReLU(len(weight))
    if weight.dim() == 4:
        output_count, input_count, kernel_side, _ = weight.shape
        return nn.Conv2d(input_count, output_count, kernel_side, stride, padding=kernel_side // 2, bias=has_bias)
    return nn.Linear(weight.shape[1], len(weight), bias=has_bias)
