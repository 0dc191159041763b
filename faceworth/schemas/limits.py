"""Sizes above which input is rejected."""

MAX_PIXELS = 210_000_000  # Slightly more than a 200-megapixel phone photo
MAX_IMAGE_BYTES = 1 << 30
MAX_EMBEDDING_DIMENSION = 8192

FILE_TOO_LARGE = f"larger than the limit of {MAX_IMAGE_BYTES >> 20} MiB"  # The `error` of such an image's row
