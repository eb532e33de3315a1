"""A model that is called once for each chunk of a stream, and keeps its state inside.

Its export forgets that state. ``opcheck fix`` makes an input and an output of it.
"""

import torch


class Smoother(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.zeros(8))

    def forward(self, chunk):
        self.level.copy_(0.9 * self.level + 0.1 * chunk.mean(0))
        return chunk - self.level


def build():
    torch.manual_seed(0)
    return Smoother().eval(), (torch.randn(16, 8),)
