"""Correct export; the two runtimes round float16 intermediates differently."""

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
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(
            torch.nn.Linear(64, 256),
            torch.nn.GELU(),
            torch.nn.LayerNorm(256),
            torch.nn.Linear(256, 8),
        ).half()

    def forward(self, x):
        x = x * 2
        y = self.net(x)
        return y + 1


def build():
    torch.manual_seed(0)
    args = (torch.randn(4, 64).half(),)
    return Model().eval(), args, {}
