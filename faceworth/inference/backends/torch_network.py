"""Running a graph on torch, in batches of one size. Each new size would cost seconds of cuDNN's planning."""

from functools import partial

import torch

from faceworth.inference.backends.fusion import Epilogue
from faceworth.inference.backends.network import Network, OnnxGraph
from faceworth.inference.backends.torch_module import build_module, is_capturable
from faceworth.schemas.errors import FaceworthError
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
    """`side` is a detector's input size. Raises FaceworthError for an operator that torch lacks."""
    side, batch_size = graph.side or side, graph.fixed_batch_size or batch_size
    shift = torch.tensor(-graph.mean / graph.std, dtype=getattr(torch, precision), device=device)
    normalize = partial(torch.add, shift, alpha=1 / graph.std)
    example = torch.zeros(batch_size, side, side, 3, dtype=torch.uint8, device=device)
    try:
        module = build_module(graph.model, normalize(example.permute(0, 3, 1, 2)), epilogue)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, KeyError, ValueError, TypeError) as error:
        raise FaceworthError(
            f"torch cannot run {graph.path} on the GPU ({' '.join(str(error).split())[:200]}); try --device cpu"
        ) from None

    def run_batch(images: torch.Tensor) -> list[torch.Tensor]:
        image_count = len(images)
        if image_count < batch_size:
            images = torch.cat([images, images.new_zeros(batch_size - image_count, side, side, 3)])
        outputs = module(normalize(images.permute(0, 3, 1, 2)))
        outputs = [outputs] if torch.is_tensor(outputs) else outputs
        return [output.reshape(batch_size, -1)[:image_count].float() for output in outputs]

    def run_network(images: torch.Tensor) -> list[torch.Tensor]:
        if len(images) <= batch_size:
            return run_batch(images)
        return [torch.cat(outputs) for outputs in zip(*map(run_batch, images.split(batch_size)), strict=True)]

    runtime = Runtime("torch-triton" if epilogue else "torch", precision)
    return Network(run_network, side, runtime, graph.last_layer, is_capturable(module))
