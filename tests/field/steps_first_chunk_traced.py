"""Traced on a later chunk, a streaming convolution loses the zero padding that the first chunk's
empty cache needs."""

import torch

EXPECT = {"level": "error", "fix": True}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv1d(4, 4, 3)

    def forward(self, chunk, cache):
        if cache.shape[2] == 0:  # culprit
            joined = torch.nn.functional.pad(chunk, (2, 0))
        else:
            joined = torch.cat([cache, chunk], 2)
        return self.conv(joined).tanh(), joined[:, :, -2:]


def build():
    torch.manual_seed(0)
    axes = {"chunk": {2: "frames"}, "cache": {2: "cached"}}
    export_kwargs = {"dynamo": False, "input_names": ["chunk", "cache"], "dynamic_axes": axes}
    return Model().eval(), (torch.randn(1, 4, 8), torch.randn(1, 4, 2)), export_kwargs


def witness():
    return torch.randn(1, 4, 8), torch.zeros(1, 4, 0)
