"""References of the float operators that ONNX Runtime adds, a file for each family."""
