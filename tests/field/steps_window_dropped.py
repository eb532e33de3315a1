"""An export tool swaps in a plain causal mask, so the file is wrong once the text outgrows the
window of 64."""

import torch

EXPECT = {"level": "error", "fix": True}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.qkv = torch.nn.Embedding(50, 16), torch.nn.Linear(16, 48)

    def mask(self, distance):
        return (distance >= 0) & (distance < 64)  # culprit

    def forward(self, input_ids):
        steps = torch.arange(input_ids.shape[1])
        q, k, v = self.qkv(self.words(input_ids))[:, None].chunk(3, -1)
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, self.mask(steps[:, None] - steps)
        )[:, 0]


def build():
    torch.manual_seed(0)
    return (
        Model().eval(),
        (torch.randint(50, (2, 16)),),
        {"dynamic_shapes": ({0: "batch", 1: "length"},)},
    )


def ship(exported, shipped):
    model, args, export_kwargs = build()
    model.mask = lambda distance: distance >= 0
    torch.onnx.export(model, args, shipped, external_data=False, **export_kwargs)


def witness():
    return (torch.randint(50, (2, 150)),)
