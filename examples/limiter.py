"""A model that torch cannot export, since it branches on a tensor's value."""

import torch


class Limiter(torch.nn.Module):
    def forward(self, x):
        peak = x.abs().max()
        if peak <= 1:
            return x
        return x / peak


def build():
    torch.manual_seed(0)
    return Limiter().eval(), (torch.randn(64),)
