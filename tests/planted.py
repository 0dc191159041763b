"""Edits that plant known faults in real photos."""

import io

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps

from faceworth.imaging.alignment import compute_alignment_transforms


def reencode_image(image, quality=15):
    file = io.BytesIO()
    image.save(file, "JPEG", quality=quality)
    return Image.open(file)


def add_watermark(image):
    position = 0.3 * image.width, 0.62 * image.height
    ImageDraw.Draw(image).text(position, "(c) photo", "white", font_size=image.width // 18)
    return image


COPY_EDITS = {
    "reencoded": reencode_image,
    "half": lambda image: reencode_image(image.reduce(2), quality=75),
    "quarter": lambda image: image.resize((image.width // 4, image.height // 4)),
    "brightened": lambda image: ImageEnhance.Brightness(image).enhance(1.3),
    "grey": lambda image: image.convert("L"),
    "cropped": lambda image: ImageOps.crop(image, image.width // 9),
    "mirrored": ImageOps.mirror,
    "rotated": lambda image: image.rotate(6, Image.Resampling.BICUBIC),
    "blurred": lambda image: image.filter(ImageFilter.GaussianBlur(1.5)),
    "watermarked": add_watermark,
}


def create_ellipse(x, y, x_radius, y_radius):
    return [(x + x_radius * np.cos(angle), y + y_radius * np.sin(angle)) for angle in np.linspace(0, 2 * np.pi, 24)]


# Polygons in the coordinates of an aligned crop, and their colours
OCCLUSIONS = {
    "mask": (
        [[(18, 68), (56, 61), (94, 68), (86, 104), (56, 120), (26, 104)]],
        ["lightblue", "white", "black", "#5a9", "#e8b4c0", "#888"],
    ),
    "sunglasses": ([create_ellipse(x, 53, 15, 10) for x in (38, 74)], ["black", "#321", "#234"]),
    "open_mouth": ([create_ellipse(56, 96, 12, 9)], ["#200808", "#501818"]),
}


def draw_occlusion(row, kind, variant):
    """Return the photo of a row of labels, with one of OCCLUSIONS drawn on its face."""
    image = Image.open(row["uri"]).convert("RGB")
    (polygons, colours) = OCCLUSIONS[kind]
    (transform,) = compute_alignment_transforms(np.array([row["box"] + row["landmarks"]]), 112)
    for polygon in polygons:
        points = np.array(polygon) @ transform[:, :2].T + transform[:, 2]
        ImageDraw.Draw(image).polygon(points.ravel().tolist(), colours[variant % len(colours)])
    return image


def create_group_photo(subject_path, bystander_path):
    """Return both photos side by side, with the bystander's half as large again."""
    subject = Image.open(subject_path)
    bystander = Image.open(bystander_path)
    bystander = bystander.resize((3 * subject.width // 2, 3 * subject.height // 2))
    photo = Image.new("RGB", (subject.width + bystander.width, bystander.height))
    photo.paste(subject)
    photo.paste(bystander, (subject.width, 0))
    return photo
