"""The values are right at every length, but the file declares its output with the example's
length."""

import torch

EXPECT = {"level": "warning", "says": "declare"}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.forwards, self.backwards = torch.nn.GRU(3, 4), torch.nn.GRU(3, 4)

    def forward(self, x):
        return torch.cat([self.forwards(x)[0], self.backwards(x.flip(0))[0].flip(0)], -1) + 1


def build():
    torch.manual_seed(0)
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    return Model().eval(), (torch.randn(4, 2, 3),), {"dynamic_shapes": shapes, "optimize": False}
