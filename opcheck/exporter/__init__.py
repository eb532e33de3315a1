"""The steps of torch's ONNX exporter, one by one. The only user of its private names."""
