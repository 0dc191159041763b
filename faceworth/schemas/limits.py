"""Sizes above which input is rejected, and other limits that several packages share."""

MAX_PIXELS = 210_000_000  # Slightly more than a 200-megapixel phone photo
MAX_IMAGE_BYTES = 1 << 30
MAX_EMBEDDING_DIMENSION = 8192
CONCURRENT_REQUESTS = 32  # As many hide the latency of an object store.

FILE_TOO_LARGE = f"larger than the limit of {MAX_IMAGE_BYTES >> 20} MiB"  # The `error` of such an image's row
