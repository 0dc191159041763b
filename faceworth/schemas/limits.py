"""Sizes above which input is rejected."""

MAX_PIXELS = 210_000_000  # Slightly more than a 200-megapixel phone photo
MAX_IMAGE_BYTES = 1 << 30
MAX_EMBEDDING_DIMENSION = 8192
