"""Prefill is causal and decoding is not. The user declares that the past may be empty, and the
export holds only the decoding path."""

import torch

EXPECT = {"level": "error", "says": "past ?= ?0"}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = torch.nn.Linear(8, 24)

    def forward(self, x, past_keys, past_values):
        q, k, v = (part.unsqueeze(1) for part in self.qkv(x).chunk(3, -1))
        prefill = bool(past_keys.shape[2] == 0)
        k, v = torch.cat([past_keys, k], 2), torch.cat([past_values, v], 2)
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=prefill), k, v


def inputs(length, past):
    return torch.randn(2, length, 8), torch.randn(2, 1, past, 8), torch.randn(2, 1, past, 8)


def build():
    torch.manual_seed(0)
    length, past = (
        torch.export.Dim("length", min=1, max=512),
        torch.export.Dim("past", min=0, max=512),
    )
    return Model().eval(), inputs(3, 5), {"dynamic_shapes": ({1: length}, {2: past}, {2: past})}


def witness():
    return inputs(6, 0)
