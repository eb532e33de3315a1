"""ONNX files as they come: reading them, cutting pieces out, and running those in a worker."""
