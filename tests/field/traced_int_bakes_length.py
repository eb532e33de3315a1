"""int() on a predicted length is traced as a constant, so every utterance has the example's
length."""

import torch

EXPECT = {"level": "error", "fix": True}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.voice = torch.nn.Conv1d(1, 2, 3, padding=1)

    def forward(self, durations):
        total = durations.sum(1)
        frames = torch.arange(int(total.max()))  # culprit
        return self.voice((frames[None] < total[:, None]).float()[:, None])


def build():
    torch.manual_seed(0)
    return Model().eval(), (torch.tensor([[2, 3, 1], [1, 1, 2]]),), {"dynamo": False}


def witness():
    return (torch.tensor([[4, 4, 3], [2, 1, 2]]),)
