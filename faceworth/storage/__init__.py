"""Everything below an output directory: the embedding store, work files, publishing and reading a run."""
