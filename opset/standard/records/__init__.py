"""The records of the standard ONNX operators, in a file for each family."""
