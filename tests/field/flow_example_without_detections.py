"""Exported on noise, in which it finds nothing, a detector's file skips its second stage for
every image."""

import torch

EXPECT = {"level": "error", "fix": True}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.score = torch.nn.Conv2d(3, 8, 4, stride=4), torch.nn.Linear(8, 1)
        self.refine = torch.nn.Linear(8, 4)
        self.score.bias.data.fill_(-4.0)

    def forward(self, image):
        cells = self.body(image).relu().flatten(2)[0].T
        scores = self.score(cells).sigmoid()[:, 0]
        found = scores > 0.5
        if not found.any():  # culprit
            return cells.new_zeros(0, 4), scores[found]
        return self.refine(cells[found]), scores[found]


def build():
    torch.manual_seed(0)
    axes = {"boxes": {0: "found"}, "scores": {0: "found"}}
    export_kwargs = {"dynamo": False, "output_names": ["boxes", "scores"], "dynamic_axes": axes}
    return Model().eval(), (torch.rand(1, 3, 16, 16),), export_kwargs


def witness():
    """Noise, and one patch of what the model looks for."""
    model, (image,), _ = build()
    wanted = torch.einsum("c,cihw->ihw", model.score.weight[0].relu(), model.body.weight).detach()
    image[0, :, :4, :4] = 8 * wanted.sign()
    return (image,)
