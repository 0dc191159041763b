"""Parsing manifests: the tables that list images or embeddings with their subjects."""
