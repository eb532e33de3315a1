"""Adaptive average pooling is decomposed for a size that divides evenly, and the ONNX model
silently returns the wrong shape for one that does not."""

import torch

EXPECT = {
    "verdict": "fail",
    "op": None,
    "kind": "dynamic-shape",
    "needs": "shapes",
    "torch": ["2.13", "2.16"],
    "source": "own",
}


class Model(torch.nn.Module):
    def forward(self, x):
        x = x * 2
        y = torch.nn.functional.adaptive_avg_pool2d(x, (2, 2))
        return y + 1


def build():
    torch.manual_seed(0)
    args = (torch.randn(1, 1, 4, 4),)
    return (
        Model().eval(),
        args,
        {"dynamic_shapes": ({2: torch.export.Dim.DYNAMIC, 3: torch.export.Dim.DYNAMIC},)},
    )


def witness():
    torch.manual_seed(1)
    return (torch.randn(1, 1, 5, 7),)
