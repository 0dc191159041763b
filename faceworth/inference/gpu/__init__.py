"""Running the models on GPUs."""
