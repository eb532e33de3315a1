"""A model that exists only as a saved TorchScript file exports rightly with the TorchScript
exporter."""

import io

import torch

EXPECT = {"level": "none"}


def build():
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2)).eval()
    x, saved = torch.randn(2, 4), io.BytesIO()
    torch.jit.save(torch.jit.trace(net, x), saved)
    saved.seek(0)
    return torch.jit.load(saved), (x,), {"dynamo": False}
