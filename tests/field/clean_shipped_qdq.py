"""A convolutional net with static int8 quantization in QDQ form."""

import torch

EXPECT = {"level": "none"}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.stages = torch.nn.ModuleList(
            torch.nn.Sequential(
                torch.nn.Conv2d(8, 8, 3, padding=1),
                torch.nn.BatchNorm2d(8),
                torch.nn.LeakyReLU(0.2),
            )
            for _ in range(5)
        )
        self.head = torch.nn.Linear(8, 4)

    def forward(self, x):
        for stage in self.stages:
            x = x + stage(x)
        return self.head(x.mean((2, 3)))


def build():
    torch.manual_seed(0)
    return Model().eval(), (torch.randn(2, 8, 12, 12),), {"input_names": ["x"]}


def ship(exported, shipped):
    from onnxruntime import quantization

    class Images(quantization.CalibrationDataReader):
        batches = iter(torch.randn(16, 2, 8, 12, 12, generator=torch.Generator().manual_seed(1)))

        def get_next(self):
            batch = next(self.batches, None)
            return None if batch is None else {"x": batch.numpy()}

    quantization.quantize_static(exported, shipped, Images())
