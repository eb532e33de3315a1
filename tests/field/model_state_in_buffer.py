"""A streaming model keeps its history in a buffer; the ONNX model forgets it, so only the first
call is right."""

import torch

EXPECT = {"level": "error", "says": "tail"}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv1d(1, 1, 3)
        self.register_buffer("tail", torch.zeros(1, 1, 2))

    def forward(self, chunk):
        joined = torch.cat([self.tail, chunk], -1)
        self.tail.copy_(joined[..., -2:])  # culprit
        return self.conv(joined)


def build():
    torch.manual_seed(0)
    return Model().eval(), (torch.randn(1, 1, 4),), {}
