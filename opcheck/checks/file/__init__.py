"""Checking any ONNX file against a reference, with no knowledge of how the file was made."""
