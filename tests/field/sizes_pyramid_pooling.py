"""A pyramid head pools a dynamic image to 1, 2, 3 and 6 bins, and the export holds only the
example's windows."""

import torch

EXPECT = {"level": "error", "fix": True}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = (
            torch.nn.Conv2d(3, 4, 3, stride=2, padding=1),
            torch.nn.Conv2d(20, 2, 1),
        )

    def forward(self, image):
        x = self.body(image).relu()
        levels = [x]
        for bins in (1, 2, 3, 6):
            pooled = torch.nn.functional.adaptive_avg_pool2d(x, bins)  # culprit
            levels.append(torch.nn.functional.interpolate(pooled, x.shape[2:], mode="bilinear"))
        return self.head(torch.cat(levels, 1))


def build():
    torch.manual_seed(0)
    return (
        Model().eval(),
        (torch.randn(1, 3, 32, 32),),
        {"dynamic_shapes": ({2: "height", 3: "width"},)},
    )


def witness():
    return (torch.randn(1, 3, 50, 72),)
