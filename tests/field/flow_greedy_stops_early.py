"""A greedy reader stops at the end token, so the traced file reads no more letters than the
example had."""

import torch

EXPECT = {"level": "error", "fix": True}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.see, self.letters = torch.nn.Linear(32, 16), torch.nn.Embedding(6, 16)
        self.cell, self.head = torch.nn.GRUCell(16, 16), torch.nn.Linear(16, 6)

    def forward(self, image):
        state, letter, rows = 3 * self.see(image.flatten(1)), torch.ones(1, dtype=torch.int64), []
        for _ in range(10):
            state = self.cell(self.letters(letter), state)
            rows.append(self.head(state))
            letter = rows[-1].argmax(-1)
            if (letter == 0).all():  # culprit
                break
        return torch.stack(rows, 1)


def image_with(model, lengths):
    images = (torch.randn(1, 4, 8) for _ in range(2000))
    return next(image for image in images if model(image).shape[1] in lengths)


def build():
    torch.manual_seed(0)
    model = Model().eval()
    return model, (image_with(model, (2, 3)),), {"dynamo": False}


def witness():
    return (image_with(build()[0], range(5, 11)),)
