"""Fusing each sequence of bias, batch norm, residual sum and activation into one pass over device memory."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from faceworth.inference.backends.torch_program import Program, Step

type Epilogue = Callable[..., torch.Tensor]  # The signature of `kernels.apply_epilogue`
_SCALE, _SHIFT, _SLOPE = range(3)


@dataclass
class _Chain:
    """Consecutive steps that compute PReLU(values * scale + shift + residual). `factors` has those three rows."""

    steps: list[Step]
    factors: torch.Tensor
    residual_name: str = ""


def fuse_epilogues(program: Program, epilogue: Epilogue) -> Program:
    """Return `program` with one call of `epilogue` for each convolution and batch norm, and for what follows it."""
    readers = defaultdict(list)
    for step in program.steps:
        for name in step.inputs:
            readers[name].append(step)
    constants = dict(program.constants)
    replacements: dict[str, list[Step]] = {}  # By a step's first output

    for step in program.steps:
        factors = _compute_layer_factors(step, program)
        if factors is None:
            continue
        chain = _Chain([step], factors)
        while not _is_activation(chain.steps[-1]):
            name = chain.steps[-1].outputs[0]
            if len(readers[name]) != 1 or name in program.output_names or readers[name][0].outputs[0] in replacements:
                break
            if not _extend_chain(chain, readers[name][0], program):
                break

        output_name = chain.steps[-1].outputs[0]
        constants[f"{output_name}:factors"] = chain.factors
        replacements |= {member.outputs[0]: [] for member in chain.steps}
        source_name = step.inputs[0]
        if step.operator == "Conv":
            source_name = f"{output_name}:unbiased"
            replacements[step.outputs[0]].append(replace(step, inputs=step.inputs[:2], outputs=[source_name]))
        inputs = [source_name, f"{output_name}:factors", chain.residual_name]
        replacements[output_name].append(Step("Epilogue", epilogue, inputs, [output_name], {}))

    steps = [fused for step in program.steps for fused in replacements.get(step.outputs[0], [step])]
    return replace(program, steps=steps, constants=constants)


def _is_activation(step: Step) -> bool:
    return step.operator in ("Relu", "PRelu")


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
        factors[_SCALE] = weight / (variance + step.options.get("epsilon", 1e-5)).sqrt()
        factors[_SHIFT] -= mean * factors[_SCALE]
    return factors


def _extend_chain(chain: _Chain, step: Step, program: Program) -> bool:
    """Add `step`, which alone reads the chain's result, and return True; or return False if it does not fit."""
    name = chain.steps[-1].outputs[0]
    other_name = next((other for other in step.inputs if other != name), "")
    channel_values = _get_channel_values(program.constants.get(other_name), chain.factors.shape[1])
    if step.operator == "Relu":
        chain.factors[_SLOPE] = 0
    elif step.operator == "PRelu" and channel_values is not None:
        chain.factors[_SLOPE] = channel_values
    elif step.operator == "Mul" and channel_values is not None and not chain.residual_name:
        chain.factors[:_SLOPE] *= channel_values
    elif step.operator == "Add" and program.shapes.get(other_name) == program.shapes[name] and not chain.residual_name:
        chain.residual_name = other_name
    else:
        return False
    chain.steps.append(step)
    return True


def _get_channel_values(constant: torch.Tensor | None, channel_count: int) -> torch.Tensor | None:
    """Return `constant` as a vector, if it has one value, or one for each channel of an image."""
    if constant is None or constant.dim() > 4:
        return None
    is_per_channel = constant.shape in ((channel_count, 1, 1), (1, channel_count, 1, 1))
    return constant.flatten() if is_per_channel or constant.numel() == 1 else None
