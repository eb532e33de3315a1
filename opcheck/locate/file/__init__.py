"""Placing a fault of any ONNX file, by lining its values up with those of the reference."""
