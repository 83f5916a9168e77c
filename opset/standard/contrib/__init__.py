"""The records of the operators that ONNX Runtime adds to ONNX, a file for each family."""
