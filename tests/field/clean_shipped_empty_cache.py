"""A right decoder, whose example is a first call. Its mask is as long as the past and the new
tokens together."""

import torch

EXPECT = {"level": "none"}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = torch.nn.Embedding(50, 8), torch.nn.Linear(8, 50)

    def forward(self, input_ids, attention_mask, past):
        x = self.words(input_ids)
        present = torch.cat([past, x], 1)
        keys = torch.arange(present.shape[1])
        queries = torch.arange(x.shape[1]) + past.shape[1]
        if not torch.compiler.is_exporting() and attention_mask.shape[1] < len(keys):
            # As in transformers, eager mode puts up with a mask that is too short.
            attention_mask = torch.nn.functional.pad(
                attention_mask, (0, len(keys) - attention_mask.shape[1])
            )
        seen = (keys <= queries[:, None]) & attention_mask[:, None, keys].bool()
        return self.head((x @ present.mT).masked_fill(~seen, -1e4).softmax(-1) @ present), present


def inputs(past):
    return (
        torch.randint(50, (2, 5)),
        torch.ones(2, past + 5, dtype=torch.int64),
        torch.randn(2, past, 8),
    )


def build():
    torch.manual_seed(0)
    return Model().eval(), inputs(past=0), {}


def ship(exported, shipped):
    shapes = {1: "new"}, {1: "total"}, {1: "past"}
    torch.onnx.export(build()[0], inputs(past=3), shipped, dynamic_shapes=shapes, verbose=False)
