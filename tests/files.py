"""Small ONNX files, and what users do to them after the export."""

import warnings
from pathlib import Path

import onnx
import torch
from torch import nn

import opcheck
from tests.support import randn


class Net(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.stages = nn.ModuleList(
            nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.LeakyReLU(0.2, True))
            for _ in range(3)
        )
        self.head = nn.Linear(4, 6)
        self.eval()

    def forward(self, x):
        for stage in self.stages:
            x = x + stage(x)
        return self.head(x.mean((2, 3)))


class Outlier(nn.Module):
    """A huge channel sets the int8 scale of the input of layers.2."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(32, 32, bias=i == 1) for i in range(4))
        self.layers[1].bias.data[0] = 500
        self.layers[2].weight.data[:, 0] = 0

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).relu()
        return x


class Squares(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        h = self.first(x)
        square = h * h
        return self.last(h * torch.rsqrt(square.mean(-1, keepdim=True) + 1e-4))


IMAGE = (randn(2, 4, 8, 8),)
TOKENS = (randn(2, 5, 32),)
LARGE = (randn(4, 16) * 500,)


def traced(model, args, name="model.onnx", **settings):
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model.eval(), args, name, dynamo=False, **settings)
    return Path(name)


def edited(path, change, name="shipped.onnx"):
    model = onnx.load(path)
    onnx.save(change(model) or model, name)
    return Path(name)


def nodes(model, op_type):
    return [node for node in model.graph.node if node.op_type == op_type]


def lose_a_slope(model):
    del nodes(model, "LeakyRelu")[1].attribute[:]


def halved(path, name="half.onnx", **settings):
    from onnxruntime.transformers import float16

    settings.setdefault("keep_io_types", True)
    onnx.save(float16.convert_float_to_float16(onnx.load(path), **settings), name)
    return Path(name)


def dynamic_int8(path, name="int8.onnx", **settings):
    from onnxruntime import quantization

    quantization.quantize_dynamic(path, name, **settings)
    return Path(name)


def static_int8(path, example, name="int8.onnx", **settings):
    from onnxruntime import quantization

    [declared] = onnx.load(path).graph.input

    class Batches(quantization.CalibrationDataReader):
        left = iter([example * scale for scale in (1, -1, 1.2)])

        def get_next(self):
            batch = next(self.left, None)
            return None if batch is None else {declared.name: batch.numpy()}

    quantization.quantize_static(path, name, Batches(), **settings)
    return Path(name)


def compare(reference, args, path, kwargs=None, **options):
    options.setdefault("reproductions", False)
    report = opcheck.compare(reference, args, path, kwargs, opcheck.Options(**options))
    assert not report.runs[0].errors
    return report


def is_clean(report):
    """Every node and the whole of it pass."""
    return report.ok and {result.verdict for result in report.results} == {"pass"}
