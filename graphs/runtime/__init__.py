"""Runs graphs in ONNX Runtime sessions, on arrays of either device."""
