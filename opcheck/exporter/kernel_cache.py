"""A torch cache that carries state from one export into the next."""

import torch


def forget_recurrent_kernels() -> None:
    """A dynamic export swaps these ops' kernels, but torch keeps whichever it saw first."""
    for op in (torch.ops.aten.gru.input, torch.ops.aten.lstm.input):
        getattr(op, "_dispatch_cache", {}).clear()
