"""Reading and running FX graphs. Knows nothing of ONNX."""
