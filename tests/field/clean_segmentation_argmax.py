"""One pixel in half a million has two logits within rounding of each other."""

import torch

EXPECT = {"level": "none"}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.c = torch.nn.Conv2d(16, 21, 3, padding=1)

    def forward(self, x):
        return torch.nn.functional.interpolate(self.c(x), scale_factor=7.5, mode="bilinear").argmax(
            1
        )


def build():
    torch.manual_seed(0)
    return Model().eval(), (torch.randn(1, 16, 96, 96),), {}
