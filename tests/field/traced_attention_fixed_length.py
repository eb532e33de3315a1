"""The tracer bakes the sequence length into MultiheadAttention's reshapes, although the axis is
declared dynamic."""

import torch

EXPECT = {"level": "error", "fix": True}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = torch.nn.MultiheadAttention(16, 2)

    def forward(self, x):
        return self.attention(x, x, x, need_weights=False)[0]  # culprit


def build():
    torch.manual_seed(0)
    kwargs = {"dynamo": False, "input_names": ["x"], "dynamic_axes": {"x": {0: "time"}}}
    return Model().eval(), (torch.randn(6, 2, 16),), kwargs


def witness():
    return (torch.randn(9, 2, 16),)
