"""Running a network on the crops of rows of labels, on a GPU if there is one."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import pyarrow as pa
from tqdm.auto import tqdm

from faceworth.inference.hardware import get_cpu_count, list_gpus
from faceworth.inference.weights_staging import fetch_staged_weights
from faceworth.schemas.job import ModelSpec
from faceworth.storage.prefetch import prefetch
from faceworth.training.crops import read_crops

type CropFunction = Callable[[np.ndarray], np.ndarray]  # uint8 crops (rows, 112, 112, 3) -> (rows, outputs)

_BATCH_ROWS = 64


def load_crop_function(spec: ModelSpec) -> CropFunction:
    """Load a model that takes aligned crops in [0, 1], in float32."""
    spec = fetch_staged_weights(spec)
    if not (gpus := list_gpus()):
        from faceworth.inference.cpu_loading import load_cpu_network

        run_on_cpu = load_cpu_network(spec, "float32").run
        return lambda crops: run_on_cpu(crops)[0]
    import torch

    from faceworth.inference.backends.onnx_graph import load_graph
    from faceworth.inference.backends.torch_network import load_torch_network

    run_on_gpu = load_torch_network(load_graph(spec), device=gpus[0], precision="float32", batch_size=_BATCH_ROWS).run
    return lambda crops: run_on_gpu(torch.from_numpy(crops).to(gpus[0]))[0].cpu().numpy()


def map_crops(
    function: CropFunction, tables: Iterable[pa.Table], description: str, row_count: int
) -> Iterator[tuple[pa.Table, np.ndarray]]:
    """Yield each batch of rows with `function` of its crops, which other threads read ahead."""
    batches = (table.slice(start, _BATCH_ROWS) for table in tables for start in range(0, len(table), _BATCH_ROWS))
    with tqdm(desc=description, total=row_count, unit=" images", leave=False, mininterval=1) as bar:
        for rows, crops in prefetch(
            lambda rows: (rows, np.stack(list(read_crops(rows)))), batches, get_cpu_count() + 1
        ):
            yield rows, function(crops)
            bar.update(len(rows))


def predict_qualities(spec: ModelSpec, rows: pa.Table) -> np.ndarray:
    batches = map_crops(load_crop_function(spec), [rows], f"Running {spec.name}", len(rows))
    return np.concatenate([np.zeros(0), *(scores[:, 0] for _, scores in batches)])
