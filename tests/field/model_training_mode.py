"""The model is exported in training mode with BatchNorm alone, so the file does not match the
model in eval mode."""

import torch

EXPECT = {"level": "error", "says": "eval\\(\\)"}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4)
        self.drop, self.head = torch.nn.Identity(), torch.nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.drop(self.norm(self.conv(x)).relu().mean((2, 3))))


def build():
    torch.manual_seed(0)
    return Model(), (torch.randn(2, 3, 8, 8) * 2 + 1,), {}  # no .eval()
