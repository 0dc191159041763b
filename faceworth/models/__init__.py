"""What each model is: its file, its ONNX graph, and its computation around a network that a backend runs.

`specs` resolves options into ModelSpecs, and `handlers` has all that differs between kinds of models.
"""
