"""OpenVINO, by way of ONNX or straight from FX."""
