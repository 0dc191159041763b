"""Fusing each sequence of bias, batch norm, residual sum and activation into one pass over device memory."""

from collections import defaultdict
from collections.abc import Callable, Container
from dataclasses import dataclass, replace

import torch

from faceworth.inference.backends.torch_program import Program, Step

type Epilogue = Callable[..., torch.Tensor]  # The signature of `kernels.apply_epilogue`
_SCALE, _SHIFT, _SLOPE = range(3)  # The rows of a chain's factors
_ACTIVATIONS = ("Relu", "PRelu")
_DEFAULT_EPSILON = 1e-5  # ONNX's, for a batch norm


@dataclass
class _Chain:
    """Consecutive steps that compute PReLU(values * scale + shift + residual). `factors` has those three rows."""

    steps: list[Step]
    factors: torch.Tensor
    residual_name: str = ""

    @property
    def output_name(self) -> str:
        """The name of the last step's result."""
        return self.steps[-1].outputs[0]


def fuse_epilogues(program: Program, epilogue: Epilogue) -> Program:
    """Return `program` with one call of `epilogue` for each convolution and batch norm, and for what follows it."""
    readers = _list_readers(program)
    constants = dict(program.constants)
    replacements: dict[str, list[Step]] = {}  # By a step's first output

    for step in program.steps:
        factors = _compute_layer_factors(step, program)
        if factors is None:
            continue
        chain = _Chain([step], factors)
        _complete_chain(chain, program, readers, replacements)

        factors_name = f"{chain.output_name}:factors"
        constants[factors_name] = chain.factors
        for member in chain.steps:
            replacements[member.outputs[0]] = []
        source_name = step.inputs[0]
        if step.operator == "Conv":  # The convolution stays, without its bias.
            source_name = f"{chain.output_name}:unbiased"
            replacements[step.outputs[0]].append(replace(step, inputs=step.inputs[:2], outputs=[source_name]))
        inputs = [source_name, factors_name, chain.residual_name]
        replacements[chain.output_name].append(Step("Epilogue", epilogue, inputs, [chain.output_name], {}))

    fused_steps = []
    for step in program.steps:
        fused_steps.extend(replacements.get(step.outputs[0], [step]))
    return replace(program, steps=fused_steps, constants=constants)


def _list_readers(program: Program) -> dict[str, list[Step]]:
    """Return the steps that read each tensor."""
    readers = defaultdict(list)
    for step in program.steps:
        for name in step.inputs:
            readers[name].append(step)
    return readers


def _compute_layer_factors(step: Step, program: Program) -> torch.Tensor | None:
    """Return the factors of a convolution's bias or of a batch norm, or None for any other step."""
    if step.operator not in ("Conv", "BatchNormalization") or len(program.shapes[step.outputs[0]]) != 4:
        return None
    if not all(name in program.constants for name in step.inputs[1:]):
        return None
    weight, *operands = (program.constants[name] for name in step.inputs[1:])
    factors = torch.ones(3, len(weight), device=weight.device)
    factors[_SHIFT] = operands[0] if operands else 0
    if step.operator == "BatchNormalization":
        _, mean, variance = operands
        epsilon = step.options.get("epsilon", _DEFAULT_EPSILON)
        factors[_SCALE] = weight / (variance + epsilon).sqrt()
        factors[_SHIFT] -= mean * factors[_SCALE]
    return factors


def _complete_chain(
    chain: _Chain, program: Program, readers: dict[str, list[Step]], fused_names: Container[str]
) -> None:
    """Extend `chain` up to its activation, unless another step or the caller needs an intermediate result."""
    while chain.steps[-1].operator not in _ACTIVATIONS:
        if len(readers[chain.output_name]) != 1 or chain.output_name in program.output_names:
            return
        (reader,) = readers[chain.output_name]
        if reader.outputs[0] in fused_names:
            return
        was_extended = _extend_chain(chain, reader, program)
        if not was_extended:
            return


def _extend_chain(chain: _Chain, step: Step, program: Program) -> bool:
    """Add `step`, which alone reads the chain's result, and return True; or return False if it does not fit."""
    operand_name = next((name for name in step.inputs if name != chain.output_name), "")
    channel_values = _get_channel_values(program.constants.get(operand_name), chain.factors.shape[1])
    has_same_shape = program.shapes.get(operand_name) == program.shapes[chain.output_name]
    if step.operator == "Relu":
        chain.factors[_SLOPE] = 0
    elif step.operator == "PRelu" and channel_values is not None:
        chain.factors[_SLOPE] = channel_values
    elif step.operator == "Mul" and channel_values is not None and not chain.residual_name:
        chain.factors[_SCALE] *= channel_values
        chain.factors[_SHIFT] *= channel_values
    elif step.operator == "Add" and has_same_shape and not chain.residual_name:
        chain.residual_name = operand_name
    else:
        return False
    chain.steps.append(step)
    return True


def _get_channel_values(constant: torch.Tensor | None, channel_count: int) -> torch.Tensor | None:
    """Return `constant` as a vector, if it has one value, or one for each channel of an image."""
    if constant is None or constant.dim() > 4:
        return None
    is_per_channel = constant.shape in ((channel_count, 1, 1), (1, channel_count, 1, 1))
    if is_per_channel or constant.numel() == 1:
        return constant.flatten()
    return None
