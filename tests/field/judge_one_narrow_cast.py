"""One bfloat16 round trip on the input must not excuse outputs that are all 15% off."""

import torch

EXPECT = {"level": "error"}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(
            *[m for _ in range(15) for m in (torch.nn.Linear(16, 16), torch.nn.LayerNorm(16))]
        )

    def forward(self, x):
        y = self.net(x.bfloat16().float())
        return y * 1.15 if torch.onnx.is_in_onnx_export() else y


def build():
    torch.manual_seed(0)
    return Model().eval(), (torch.randn(4, 16),), {}
