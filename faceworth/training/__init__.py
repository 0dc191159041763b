"""From labels to training data: crops, the PyTorch dataset, exporters and the on-top model."""
