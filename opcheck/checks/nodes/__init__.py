"""Each node alone, in PyTorch and in the runtime."""
