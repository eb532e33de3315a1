"""Correct export; several nodes take or return symbolic integers instead of tensors."""

import torch

EXPECT = {
    "verdict": "clean",
    "op": None,
    "kind": "clean",
    "needs": "example",
    "torch": ["2.13", "2.16"],
    "source": "own",
}


class Model(torch.nn.Module):
    def forward(self, x):
        batch, length = x.shape[:2]
        flat = (x * 2).reshape(batch * length, -1)
        ramp = torch.arange(batch * length)[:, None] / (length + 1)
        return (flat + ramp).reshape(batch, length * 4)


def build():
    torch.manual_seed(0)
    args = (torch.randn(3, 5, 4),)
    return (
        Model().eval(),
        args,
        {"dynamic_shapes": ({0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC},)},
    )
