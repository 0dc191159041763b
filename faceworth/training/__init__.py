"""Training on the labels: the quality model, SER-FIQ's on-top model and the PyTorch dataset."""
