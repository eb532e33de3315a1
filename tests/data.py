"""Small models with a task, their int8 files, and the loop that a user would write to judge one."""

import onnxruntime
import torch
from torch import nn

from tests import files


class Classifier(nn.Module):
    """``outlier`` sets the scale of the input of layers.1, and so how many labels int8 changes."""

    def __init__(self, outlier=0.0, width=64, outputs=10):
        super().__init__()
        torch.manual_seed(0)
        sizes = 16, width, width, width, outputs
        self.layers = nn.ModuleList(map(nn.Linear, sizes, sizes[1:]))
        for layer in self.layers:
            nn.init.kaiming_normal_(layer.weight)
        self.layers[0].bias.data[0] = outlier
        self.layers[1].weight.data[:, 0] = 0
        self.eval()

    def forward(self, x):
        for layer in self.layers[:-1]:
            x = layer(x).relu()
        return self.layers[-1](x)


def samples(count, *shape, seed=1):
    return torch.randn(count, *shape or (16,), generator=torch.Generator().manual_seed(seed))


def exported(model, example, outputs=None, name="model.onnx"):
    """With a dynamic batch."""
    settings = {"input_names": ["x"], "output_names": outputs, "dynamic_axes": {"x": [0]}}
    return files.traced(model, (example,), name, **settings)


def outputs_of(path, batches):
    session = onnxruntime.InferenceSession(path)
    runs = (session.run(None, {"x": batch.numpy()})[0] for batch in batches)
    return torch.cat(list(map(torch.from_numpy, runs)))


def flips(model, path, batches):
    """The positions of the samples whose top label the file changes."""
    changed = outputs_of(path, batches).argmax(1) != model(torch.cat(list(batches))).argmax(1)
    return changed.nonzero().flatten().tolist()


def decibels(model, path, batches):
    expected = model(torch.cat(list(batches))).detach()
    return float(20 * (expected.norm() / (outputs_of(path, batches) - expected).norm()).log10())
