"""A GRU keeps its state in a parameter between frames, and the file starts from the same state
on every call."""

import torch

EXPECT = {"level": "error", "says": "state|between calls"}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = torch.nn.GRU(6, 8, batch_first=True)
        self.memory = torch.nn.Parameter(torch.zeros(1, 1, 8), requires_grad=False)

    def forward(self, frame):
        out, memory = self.gru(frame, self.memory)
        self.memory.data = memory.detach()  # culprit
        return out.sigmoid()


def build():
    torch.manual_seed(0)
    return Model().eval(), (torch.randn(1, 1, 6),), {"dynamo": False}
