"""The Hugging Face Hub, model cards and ONNX."""
