"""Fine-tunes a model inside ONNX Runtime."""
