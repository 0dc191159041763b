"""Running a graph on torch, in batches of one size. Each new size would cost seconds of cuDNN's planning."""

import torch

from faceworth.inference.backends.fusion import Epilogue, fuse_epilogues
from faceworth.inference.backends.torch_conversion import convert_to_torch
from faceworth.models.network import Network, OnnxGraph
from faceworth.schemas.job import NumberFormat, Runtime


def load_torch_network(
    graph: OnnxGraph,
    side: int = 0,
    *,
    device: str,
    precision: NumberFormat,
    batch_size: int,
    epilogue: Epilogue | None = None,
) -> Network:
    """Return `graph` on `device`, fused if there is an `epilogue`. `side` is a detector's input size.

    torch's errors pass through, so that the caller can try another precision.
    """
    side = graph.side or side
    batch_size = graph.fixed_batch_size or batch_size
    shift = torch.tensor(-graph.mean / graph.std, dtype=getattr(torch, precision), device=device)

    def normalize_pixels(images: torch.Tensor) -> torch.Tensor:
        return torch.add(shift, images.permute(0, 3, 1, 2), alpha=1 / graph.std)

    example = torch.zeros(batch_size, side, side, 3, dtype=torch.uint8, device=device)
    program = convert_to_torch(graph.model, normalize_pixels(example))
    if epilogue:
        program = fuse_epilogues(program, epilogue)

    def run_batch(images: torch.Tensor) -> list[torch.Tensor]:
        image_count = len(images)
        if image_count < batch_size:
            padding = images.new_zeros(batch_size - image_count, side, side, 3)
            images = torch.cat([images, padding])
        outputs = program(normalize_pixels(images))
        return [output.reshape(batch_size, -1)[:image_count].float() for output in outputs]

    def run_network(images: torch.Tensor) -> list[torch.Tensor]:
        if len(images) <= batch_size:
            return run_batch(images)
        outputs_by_batch = [run_batch(batch) for batch in images.split(batch_size)]
        return [torch.cat(parts) for parts in zip(*outputs_by_batch, strict=True)]

    runtime = Runtime("torch-triton" if epilogue else "torch", precision)
    return Network(run_network, side, runtime, graph.last_layer)
