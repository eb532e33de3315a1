"""A right file in which every name is changed and the metadata is gone."""

import onnx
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


def anonymise(model):
    names = {}
    for number, node in enumerate(model.graph.node):
        del node.metadata_props[:]
        node.name, node.doc_string = f"n{number}", ""
        node.input[:] = [names.setdefault(name, f"v{len(names)}") for name in node.input]
        node.output[:] = [names.setdefault(name, f"v{len(names)}") for name in node.output]
    for value in [*model.graph.input, *model.graph.output, *model.graph.initializer]:
        value.name = names.get(value.name, value.name)
    del model.graph.value_info[:]
    return model


def ship(exported, shipped):
    onnx.save(anonymise(onnx.load(exported)), shipped)
