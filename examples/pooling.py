"""A small model whose export is wrong without a word: ONNX ignores ``divisor_override``.

Check it with ``opcheck check examples/pooling.py:build``, or run this file to use the flag.
"""

import torch


class DensityMap(torch.nn.Module):
    """Counts objects by summing a density over cells of 4 by 4 pixels."""

    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, 1, 3, padding=1)

    def forward(self, image):
        density = self.conv(image).sigmoid()
        return torch.nn.functional.avg_pool2d(density, 4, divisor_override=1)


def build():
    torch.manual_seed(0)
    return DensityMap().eval(), (torch.rand(1, 3, 16, 16),)


if __name__ == "__main__":
    import opcheck

    program = opcheck.export(*build(), op_level_debug=True)
    print("The export is right." if program.diagnostics.ok else "The export is wrong.")
