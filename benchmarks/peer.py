"""The script that a careful user would write on the stock libraries. It uses nothing of faceworth.

On a CPU, loader workers run InsightFace's detector and alignment. On a GPU they only decode, and detection and
alignment are batched on the GPU.
"""

import argparse
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import cv2
import numpy as np
import onnx
import onnx2torch
import onnxruntime
import torch
from facenet_pytorch import InceptionResnetV1
from insightface.model_zoo.scrfd import SCRFD
from insightface.utils.face_align import arcface_dst, norm_crop
from torch.nn.functional import affine_grid, grid_sample, normalize

PASS_COUNT = 100
CANVAS_SIDE = 256


def create_session(model: str | bytes, thread_count: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.log_severity_level = 3
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Or it would spin while torch works.
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


class CanvasDataset(torch.utils.data.Dataset):
    """Each image letterboxed for the detector."""

    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> np.ndarray:
        cv2.setNumThreads(1)
        image = cv2.imread(self.paths[index], cv2.IMREAD_COLOR_RGB)
        canvas = np.zeros((CANVAS_SIDE,) * 2 + (3,), "u1")
        scale = CANVAS_SIDE / max(image.shape)
        image = cv2.resize(image, None, fx=scale, fy=scale)
        canvas[: image.shape[0], : image.shape[1]] = image
        return canvas


class CropDataset(CanvasDataset):
    """Whether each image has a face, and its two crops."""

    def __init__(self, paths: list[Path], detector_path: str) -> None:
        self.paths = paths
        self.detector_path = detector_path
        self.detector = None

    def __getitem__(self, index: int) -> tuple[bool, np.ndarray, np.ndarray]:
        if self.detector is None:
            cv2.setNumThreads(1)
            self.detector = SCRFD(self.detector_path, create_session(self.detector_path, 1))
            self.detector.prepare(0, input_size=(CANVAS_SIDE, CANVAS_SIDE), det_thresh=0.3)
        image = cv2.imread(str(self.paths[index]))
        boxes, landmarks = self.detector.detect(image, max_num=1)
        if not len(boxes):
            return False, np.zeros((3, 112, 112), np.uint8), np.zeros((3, 160, 160), np.uint8)
        margin = (boxes[0, 2:4] - boxes[0, :2]) / 8
        left, top, right, bottom = np.maximum(boxes[0, :4] + [*-margin, *margin], 0).astype(int)
        crops = norm_crop(image, landmarks[0]), cv2.resize(image[top:bottom, left:right], (160, 160))
        return True, *(cv2.cvtColor(crop, cv2.COLOR_BGR2RGB).transpose(2, 0, 1) for crop in crops)


class AlignedDataset(CanvasDataset):
    """The same for images that are aligned crops, which need no detector."""

    def __getitem__(self, index: int) -> tuple[bool, np.ndarray, np.ndarray]:
        cv2.setNumThreads(1)
        crop = cv2.imread(self.paths[index], cv2.IMREAD_COLOR_RGB)
        return True, crop.transpose(2, 0, 1), cv2.resize(crop, (160, 160)).transpose(2, 0, 1)


class GpuCropper:
    """Crops each canvas's most confident face, which needs no suppression."""

    def __init__(self, detector_path: str, device: str, uses_autocast: bool) -> None:
        self.detector = onnx2torch.convert(detector_path).eval().to(device, memory_format=torch.channels_last)
        positions = [(x, y, s) for s in (8, 16, 32) for y in range(0, CANVAS_SIDE, s) for x in range(0, CANVAS_SIDE, s)]
        self.anchors = torch.tensor(positions, device=device).repeat_interleave(2, dim=0)
        template = torch.view_as_complex(torch.tensor(arcface_dst, device=device) / 56 - 1)
        self.template = template - template.mean()
        self.template_centre = template.mean()
        self.device = device
        self.uses_autocast = uses_autocast

    def __call__(self, canvases: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        pixels = canvases.to(self.device, non_blocking=True).permute(0, 3, 1, 2).float()
        count = len(canvases)
        with torch.autocast(self.device, torch.float16, self.uses_autocast):
            outputs = self.detector((pixels - 127.5) / 128)
        outputs = [x.view(-1, count, 2, x.shape[-1]).transpose(0, 1).flatten(1, 2).float() for x in outputs]
        confidences, boxes, landmarks = (torch.cat(outputs[start : start + 3], dim=1) for start in (0, 3, 6))
        (confidences, best) = confidences[..., 0].max(dim=1)
        rows = torch.arange(count, device=self.device)
        offsets = torch.cat([-boxes[rows, best, :2], boxes[rows, best, 2:], landmarks[rows, best]], dim=1)
        points = self.anchors[best, None, :2] + offsets.view(count, 7, 2) * self.anchors[best, None, 2:]
        points = torch.view_as_complex(points * (2 / CANVAS_SIDE) - 1)

        rotation = (points[:, 2:] * self.template.conj()).sum(dim=1) / self.template.abs().square().sum()
        shift = points[:, 2:].mean(dim=1) - rotation * self.template_centre
        aligned = [rotation.real, -rotation.imag, shift.real, rotation.imag, rotation.real, shift.imag]
        radius = (points[:, 1] - points[:, 0]) * (1.25 / 2)
        centre = points[:, :2].mean(dim=1)
        boxed = [radius.real, 0 * radius.real, centre.real, 0 * radius.real, radius.imag, centre.imag]
        grids = (
            affine_grid(torch.stack(matrix, dim=1).view(count, 2, 3), [count, 3, side, side], align_corners=False)
            for matrix, side in ((aligned, 112), (boxed, 160))
        )
        return confidences > 0.3, *(grid_sample(pixels, grid, align_corners=False) for grid in grids)


class Comparator:
    """One pass through the backbone, and PASS_COUNT through the last layer."""

    def __init__(self, backbone, head, feature_count: int, rate: float, std: float, device: str) -> None:
        self.backbone = backbone
        self.head = head.eval().to(device)
        self.std = std
        self.device = device
        self.masks = (torch.rand(PASS_COUNT, feature_count, device=device) >= rate) / (1 - rate)

    def __call__(self, crops: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        crops = crops.to(self.device, non_blocking=True)
        hidden = self.backbone(((crops.float() - 127.5) / self.std).contiguous(memory_format=torch.channels_last))
        masks = self.masks.to(hidden.dtype)
        qualities = []
        for rows in hidden.split(2 if self.device == "cpu" else 256):
            passes = normalize(self.head((rows[:, None] * masks).flatten(0, 1))).view(len(rows), PASS_COUNT, -1)
            qualities.append(2 * torch.sigmoid(-torch.cdist(passes, passes).sum(dim=(1, 2)) / PASS_COUNT**2))
        return normalize(self.head(hidden)).float(), torch.cat(qualities)


def load_arcface(path: str, device: str) -> Comparator:
    model = onnx.shape_inference.infer_shapes(onnx.load(path))
    hidden = next(node.input[0] for node in model.graph.node if node.op_type == "Gemm")
    extract = onnx.utils.Extractor(model).extract_model
    backbone = extract([model.graph.input[0].name], [hidden])
    head = extract([hidden], [model.graph.output[0].name])
    if device == "cuda":
        run_backbone = onnx2torch.convert(backbone).eval().to(device, memory_format=torch.channels_last)
    else:
        session = create_session(backbone.SerializeToString(), torch.get_num_threads())

        def run_backbone(pixels: torch.Tensor) -> torch.Tensor:
            return torch.from_numpy(session.run(None, {model.graph.input[0].name: pixels.contiguous().numpy()})[0])

    return Comparator(run_backbone, onnx2torch.convert(head), 25088, 0.4, 127.5, device)


def load_facenet(path: str, device: str) -> Comparator:
    network = InceptionResnetV1().eval()
    network.load_state_dict(torch.load(path, weights_only=True), strict=False)
    layers = list(network.to(device, memory_format=torch.channels_last).children())
    backbone = torch.nn.Sequential(*layers[:-3], torch.nn.Flatten())
    head = torch.nn.Sequential(*layers[-2:])
    return Comparator(backbone, head, 1792, 0.6, 128, device)


def compute_utility_scores(embeddings: np.ndarray, subjects: np.ndarray, is_reference: np.ndarray) -> np.ndarray:
    """Use sums of references instead of the matrix of all scores, which would not fit in memory."""
    references = embeddings[is_reference]
    probes = embeddings[~is_reference]
    sums = np.zeros((subjects.max() + 1, embeddings.shape[1]), np.float32)
    np.add.at(sums, subjects[is_reference], references)
    mated_counts = np.bincount(subjects[is_reference], minlength=len(sums))[subjects[~is_reference]]
    mated_sums = np.einsum("ij,ij->i", probes, sums[subjects[~is_reference]])
    non_mated_means = (probes @ references.sum(axis=0) - mated_sums) / (len(references) - mated_counts)
    return 100 * np.clip((mated_sums / mated_counts - non_mated_means) / (1 - non_mated_means.mean()), 0, 1)


def iterate_crops(paths: list[Path], arguments: argparse.Namespace) -> Iterator:
    """Start the loader workers, and return batches of whether each image has a face, and of its two crops."""
    cpu_count = len(os.sched_getaffinity(0))
    is_aligned = arguments.detector == "none"
    if arguments.device == "cpu":
        dataset = AlignedDataset(paths) if is_aligned else CropDataset(paths, arguments.detector)
        return iter(torch.utils.data.DataLoader(dataset, 16, num_workers=cpu_count // 2 or 1))
    dataset = AlignedDataset(paths) if is_aligned else CanvasDataset(paths)
    batches = iter(torch.utils.data.DataLoader(dataset, 256, num_workers=cpu_count - 1, pin_memory=True))
    return batches if is_aligned else map(GpuCropper(arguments.detector, arguments.device, arguments.autocast), batches)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("images", "detector", "arcface", "facenet", "device", "output_path"):
        parser.add_argument(name)
    parser.add_argument("--autocast", action="store_true", help="run the GPU's networks in float16")
    arguments = parser.parse_args()
    device = arguments.device
    torch.backends.cudnn.benchmark = True
    paths = sorted(Path(arguments.images).rglob("*.jpg"))
    batches = iterate_crops(paths, arguments)
    comparators = load_arcface(arguments.arcface, device), load_facenet(arguments.facenet, device)
    results = []
    completions = []
    for has_face, *crops in batches:
        with torch.autocast(device, torch.float16, arguments.autocast):
            outputs = [output for run, images in zip(comparators, crops, strict=True) for output in run(images)]
        results.append([tensor.cpu().numpy() for tensor in (has_face, *outputs)])
        completions.append((time.time(), len(has_face)))

    has_face, *outputs = map(np.concatenate, zip(*results, strict=True))
    subjects = np.unique([str(path.parent) for path in paths], return_inverse=True)[1][has_face]
    is_reference = np.array([path.name.endswith("_0001.jpg") for path in paths])[has_face]
    scores = [compute_utility_scores(embeddings[has_face], subjects, is_reference) for embeddings in outputs[::2]]
    np.savez(arguments.output_path, utility_scores=scores, serfiq=outputs[1::2])
    print(json.dumps({"completions": completions}))


if __name__ == "__main__":
    main()
