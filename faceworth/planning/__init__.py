"""What a run has to compute, and whether it may start."""
