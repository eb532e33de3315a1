"""The tracer loses a write that goes through a named view, so the returned cache is never
updated."""

import torch

EXPECT = {"level": "error", "fix": True}


class Model(torch.nn.Module):
    def forward(self, x, cache):
        new_cache = cache.clone()
        layer = new_cache[1]
        layer[:, -2:] = x[:, -2:]  # culprit
        return x + cache[1], new_cache


def build():
    torch.manual_seed(0)
    return Model().eval(), (torch.randn(2, 4), torch.randn(3, 2, 4)), {"dynamo": False}
