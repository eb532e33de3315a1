"""The engines that run ONNX, and the worker process that hosts them. No torch here."""
