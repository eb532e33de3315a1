"""PyTorch's own operator samples, taken through the node checks."""
