"""input_names follows the tokenizer's order and not forward's, so a caller who feeds by name
swaps mask and segments."""

import torch

EXPECT = {"level": "error", "says": "attention_mask|token_type_ids"}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.segments = torch.nn.Embedding(50, 8), torch.nn.Embedding(2, 8)
        self.head = torch.nn.Linear(8, 3)

    def forward(self, input_ids, attention_mask, token_type_ids):
        h = (self.words(input_ids) + self.segments(token_type_ids)).tanh() * attention_mask[
            ..., None
        ]
        return self.head(h.sum(1) / attention_mask.sum(1, keepdim=True).clamp(min=1))


def build():
    torch.manual_seed(0)
    ids = torch.randint(50, (2, 6))
    names = ["input_ids", "token_type_ids", "attention_mask"]
    return (
        Model().eval(),
        (ids, torch.ones_like(ids), torch.zeros_like(ids)),
        {"input_names": names},
    )
