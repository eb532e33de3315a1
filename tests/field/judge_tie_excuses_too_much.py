"""Tied scores allow other indices, but not ones that are out of range."""

import torch

EXPECT = {"level": "error"}


class Model(torch.nn.Module):
    def forward(self, x):
        i = x.relu().topk(8).indices
        return torch.cat([i[:5], i[5:] + 1000]) if torch.onnx.is_in_onnx_export() else i


def build():
    torch.manual_seed(0)
    return Model().eval(), (torch.tensor([5.0, 4, 3, 2, 1] + [-1.0] * 20),), {}
