"""Float64 references of the standard operators that onnx.reference computes wrongly or slowly."""
