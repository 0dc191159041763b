"""Fusing each sequence of bias, batch norm, residual sum and activation into one pass over device memory."""

from collections.abc import Callable

import torch
from onnx2torch.node_converters.activations import OnnxPReLU
from torch import fx, nn

type Epilogue = Callable[..., torch.Tensor]  # The signature of `kernels.apply_epilogue`
_SCALE, _SHIFT, _SLOPE = range(3)


class FusedEpilogue(nn.Module):
    def __init__(self, epilogue: Epilogue, factors: torch.Tensor) -> None:
        super().__init__()
        self._epilogue, self._factors = epilogue, factors

    def forward(self, values: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        return self._epilogue(values, self._factors, residual)


def fuse_epilogues(module: fx.GraphModule, epilogue: Epilogue) -> None:
    """Rewrite `module` in place. Each node's `meta` needs its `shape` and, if it is input-independent, `constant`."""
    for node in list(module.graph.nodes):
        layer = get_layer(node)
        if not isinstance(layer, nn.Conv2d | nn.BatchNorm2d):
            continue
        factors = _get_layer_factors(layer)
        last, residuals = _fold_successors(node, factors)
        if isinstance(layer, nn.Conv2d):
            layer.bias = None
        module.add_submodule(f"{node.name}_fused", FusedEpilogue(epilogue, factors))
        with module.graph.inserting_after(last):
            fused = module.graph.call_module(f"{node.name}_fused")
        last.replace_all_uses_with(fused)
        fused.args, fused.meta = (node if isinstance(layer, nn.Conv2d) else node.args[0], *residuals), last.meta


def get_layer(node: fx.Node) -> nn.Module | None:
    module = node.graph.owning_module
    return module.get_submodule(str(node.target)) if module and node.op == "call_module" else None


def _get_layer_factors(layer: nn.Conv2d | nn.BatchNorm2d) -> torch.Tensor:
    channels = len(layer.weight)
    factors = torch.ones(3, channels, device=layer.weight.device)
    factors[_SHIFT] = 0 if layer.bias is None else layer.bias
    if isinstance(layer, nn.BatchNorm2d):
        assert layer.running_mean is not None and layer.running_var is not None
        factors[_SCALE] = layer.weight / (layer.running_var.float() + layer.eps).sqrt()
        factors[_SHIFT] -= layer.running_mean * factors[_SCALE]
    return factors


def _fold_successors(node: fx.Node, factors: torch.Tensor) -> tuple[fx.Node, list[fx.Node]]:
    """Fold the successors of `node` into `factors`. Return the last folded node, and the residual if there is one."""
    residuals: list[fx.Node] = []
    while len(node.users) == 1:
        (user,) = node.users
        layer, others = get_layer(user), [other for other in user.all_input_nodes if other is not node]
        constants = _get_channel_constants(others[0], factors.shape[1]) if others else None
        if isinstance(layer, nn.ReLU):
            factors[_SLOPE] = 0
            return user, residuals
        if isinstance(layer, OnnxPReLU) and constants is not None:
            factors[_SLOPE] = constants
            return user, residuals
        if residuals or len(others) != 1 or getattr(layer, "broadcast", None):
            break
        operation = getattr(layer, "math_op_function", None)
        if operation is torch.mul and constants is not None:
            factors[:_SLOPE] *= constants
        elif operation is torch.add and others[0].meta["shape"] == node.meta["shape"]:
            residuals.append(others[0])
        else:
            break
        node = user
    return node, residuals


def _get_channel_constants(node: fx.Node, channels: int) -> torch.Tensor | None:
    constant = node.meta.get("constant")
    if constant is None or constant.dim() > 4:
        return None
    return (
        constant.flatten()
        if constant.numel() == 1 or constant.shape in ((channels, 1, 1), (1, channels, 1, 1))
        else None
    )
