"""Model files: resolving, fetching, converting and checking them."""
