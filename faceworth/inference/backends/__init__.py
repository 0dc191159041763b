"""Running ONNX graphs: on OpenVINO or onnxruntime on a CPU, and on torch on a GPU."""
