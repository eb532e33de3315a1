"""Dropout that is meant to stay on at inference gives the same, undropped output on every ONNX
run."""

import torch

EXPECT = {"level": "error"}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.out = torch.nn.Linear(6, 32), torch.nn.Linear(32, 2)

    def forward(self, x):
        h = torch.nn.functional.dropout(self.hidden(x).relu(), 0.5, training=True)  # culprit
        return self.out(h)


def build():
    torch.manual_seed(0)
    return Model().eval(), (torch.randn(4, 6),), {}
