"""One record for each standard ONNX operator, with a module for each family."""
