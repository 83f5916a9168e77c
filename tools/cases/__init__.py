"""Test cases in the layout of ONNX's backend tests: their files, their export and their check."""
