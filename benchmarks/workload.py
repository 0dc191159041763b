"""The benchmarks' models and images."""

import itertools
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from benchmarks.networks import write_iresnet50, write_scrfd10g

DATA_DIRECTORY = Path(os.environ.get("FACEWORTH_TEST_DATA", "../shared")).absolute()


@dataclass(frozen=True)
class Models:
    detector: Path | str  # "none" for aligned crops
    arcface: Path
    facenet: Path

    def format_options(self) -> list[str]:
        comparators = [f"--comparator={name}={getattr(self, name)}" for name in ("arcface", "facenet")]
        # Random weights never confirm a convention, so without --preprocess each run would check it.
        return [f"--detector={self.detector}", *comparators, "--preprocess=arcface=rgb", "--references=*_0001.jpg"]


SMALL_MODELS = Models(
    *(
        DATA_DIRECTORY / "models" / f
        for f in ("det_500m.onnx", "arcface_mobilefacenet.onnx", "facenet_casia_webface.pt")
    )
)


def write_default_size_models(directory: Path) -> Models:
    import torch

    from faceworth.models.checkpoints import load_state_dict

    # In torch's current format, which the peer's torch.load accepts
    torch.save(load_state_dict(str(SMALL_MODELS.facenet)), directory / "facenet.pt")
    detector = write_scrfd10g(directory / "scrfd10g.onnx", SMALL_MODELS.detector)
    return Models(detector, write_iresnet50(directory / "iresnet50.onnx"), directory / "facenet.pt")


def write_resized_image(size: tuple[int, int], source: Path, path: Path) -> None:
    Image.open(source).resize(size, box=(0, 31, 250, 219)).save(
        path, **{"quality": 90} if path.suffix == ".jpg" else {}
    )


def write_aligned_crop(source: Path, path: Path) -> None:
    """Write the face as the large training sets hold it. LFW's faces are registered, so one box suits them all."""
    Image.open(source).resize((112, 112), box=(62, 54, 190, 182)).save(path, quality=95)


def write_images(
    directory: Path,
    image_count: int,
    write_image: Callable[[Path, Path], object] = shutil.copyfile,
    suffix: str = ".jpg",
) -> Path:
    """Pass LFW's images through `write_image`. If there are too few, hard links repeat them as further subjects."""
    sources = sorted((DATA_DIRECTORY / "data/lfw").rglob("*.jpg"))
    for index, source in zip(range(image_count), itertools.cycle(sources)):
        first, path = (
            directory / f"{cycle}-{source.parent.name}" / source.with_suffix(suffix).name
            for cycle in (0, index // len(sources))
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        if path != first:
            path.hardlink_to(first)
        else:
            write_image(source, path)
    return directory
