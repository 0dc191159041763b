"""The section "Detection and alignment in other languages" of docs/gate.md, implemented from its text alone.

It uses neither faceworth nor OpenCV, so it is an independent check of both the text and the product.
"""

import numpy as np
import onnxruntime

TEMPLATE = np.array(
    [[38.2946, 51.6963], [73.5318, 51.5014], [56.0252, 71.7366], [41.5493, 92.3655], [70.7299, 92.2041]]
)


def halve_image(image):
    height = round(image.shape[0] / 2)
    width = round(image.shape[1] / 2)
    padded = np.pad(image, [(0, 1), (0, 1), (0, 0)], "edge")[: 2 * height, : 2 * width]
    row_sums = padded[::2].astype(np.uint16) + padded[1::2]
    sums = row_sums[:, ::2] + row_sums[:, 1::2]
    return ((sums + 2) // 4).astype(np.uint8)


def resample_square(image, side, a, b, origin_x, origin_y):
    reduction = 1
    while reduction <= 0.6 * np.hypot(a, b) and max(image.shape[:2]) > 96:
        image = halve_image(image)
        reduction *= 2
    v, u = np.mgrid[:side, :side]
    x = (a * u - b * v + origin_x + 0.5) / reduction - 0.5
    y = (b * u + a * v + origin_y + 0.5) / reduction - 0.5
    height, width, _ = image.shape
    total = np.zeros((side, side, 3))
    for column in (np.floor(x), np.floor(x) + 1):
        for row in (np.floor(y), np.floor(y) + 1):
            is_inside = (column >= 0) & (column < width) & (row >= 0) & (row < height)
            weights = np.where(is_inside, (1 - abs(x - column)) * (1 - abs(y - row)), 0)
            total += weights[..., None] * image[row.astype(int) % height, column.astype(int) % width]
    return total.round().astype(np.uint8)


def crop_face(image, landmarks):
    x, y = (landmarks - landmarks.mean(axis=0)).T
    u, v = (TEMPLATE - TEMPLATE.mean(axis=0)).T
    c = np.sum(x * u + y * v)
    s = np.sum(y * u - x * v)
    k = np.sum(x * x + y * y) / (c * c + s * s)
    a = k * c
    b = k * s
    mean_x, mean_y = landmarks.mean(axis=0)
    mean_u, mean_v = TEMPLATE.mean(axis=0)
    return resample_square(image, 112, a, b, mean_x - a * mean_u + b * mean_v, mean_y - b * mean_u - a * mean_v)


def compute_area(box):
    return (box[2] - box[0]) * (box[3] - box[1])


def compute_intersection(first, second):
    sides = np.minimum(first[2:4], second[2:4]) - np.maximum(first[:2], second[:2])
    return sides.clip(min=0).prod()


def compute_iou(first, second):
    intersection = compute_intersection(first, second)
    return intersection / (compute_area(first) + compute_area(second) - intersection)


def compute_extent(face):
    return max(face[2] - face[0], face[3] - face[1])


class DocumentedDetector:
    """A face is its box and its landmarks, as 14 numbers."""

    def __init__(self, path):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 3
        self.session = onnxruntime.InferenceSession(path, options)

    def find_face(self, image):
        height, width, _ = image.shape
        length = max(width, height)
        searches = [(0, length, 256), (-length / 2, 2 * length, 256)]
        if length > 384:
            searches.append((0, length, 640))
        if length > 768:
            searches.append((0, length, 1280))

        def compute_prominence(face):
            centre_offset = (face[:2] + face[2:4] - (width, height)) / 2
            return compute_area(face) - 2 * np.sum(centre_offset**2)

        for start, window_side, canvas_side in searches:
            faces, best_confidence = self.detect_in_window(image, start, start, window_side, canvas_side)
            if not faces:
                continue
            face = max(faces, key=compute_prominence)
            if best_confidence < 0.5:
                factors = (4, 8, 2) if canvas_side == 256 else (4, 8)
                if all(self.detect_again(image, face, factor) is None for factor in factors):
                    continue
            if 40 <= compute_extent(face) * canvas_side / window_side <= 200:
                return face
            refined_face = self.detect_again(image, face, 2)
            return face if refined_face is None else refined_face
        return None

    def detect_again(self, image, face, factor):
        window_side = factor * compute_extent(face)
        left, top = (face[:2] + face[2:4] - window_side) / 2
        faces, _ = self.detect_in_window(image, left, top, window_side, 256)
        matches = []
        for candidate in faces:
            if compute_intersection(candidate, face) > min(compute_area(candidate), compute_area(face)) / 2:
                matches.append(candidate)
        return max(matches, key=lambda match: compute_iou(match, face), default=None)

    def detect_in_window(self, image, left, top, window_side, canvas_side):
        step = window_side / canvas_side
        canvas = resample_square(image, canvas_side, step, 0, left + (step - 1) / 2, top + (step - 1) / 2)
        inputs = (canvas.transpose(2, 0, 1)[None].astype(np.float32) - 127.5) / 128
        outputs = self.session.run(None, {self.session.get_inputs()[0].name: inputs})
        candidates = []
        for index, stride in enumerate((8, 16, 32)):
            confidences, boxes, landmarks = outputs[index::3]
            for anchor in np.flatnonzero(confidences > 0.3):
                row, column = divmod(anchor // 2, canvas_side // stride)
                offsets = np.concatenate([boxes[anchor] * (-1, -1, 1, 1), landmarks[anchor]]).reshape(7, 2)
                points = (offsets + (column, row)) * stride * step + (left, top)
                candidates.append((confidences[anchor, 0], points.ravel()))
        candidates.sort(key=lambda candidate: -candidate[0])
        faces = []
        for _, candidate in candidates[:128]:
            if all(compute_iou(candidate, face) <= 0.4 for face in faces):
                faces.append(candidate)
        return faces, candidates[0][0] if candidates else 0
