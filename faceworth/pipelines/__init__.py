"""The Beam graphs, composed from `faceworth.transforms`."""
