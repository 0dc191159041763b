"""Decoding, resampling, alignment, portrait measures and degradations. Runs no network."""
