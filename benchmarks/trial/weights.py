"""Making a freshly built model small, and its random weights such that every layer counts."""

import itertools

import torch
from torch import nn


def drop_repeats(model):
    """Of each row of blocks whose weights have the same shapes, keep only the first."""
    for rows in list(model.modules()):
        if type(rows) not in (nn.Sequential, nn.ModuleList):
            continue
        kept = [next(group) for _, group in itertools.groupby(rows, _signature)]
        if len(kept) < len(rows):
            del rows[:]
            rows.extend(kept)
    return model


def _signature(block):
    shapes = [(name, each.shape) for name, each in block.named_parameters()]
    # A few weights are one of several parallel branches, rather than a block.
    return (type(block), shapes) if len(shapes) > 5 else id(block)


@torch.no_grad()
def enliven(model):
    """Libraries start residual branches at zero and matrices near it, which would hide faults."""
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            if not weight.is_floating_point() or not weight.numel():
                continue
            noise = torch.randn_like(weight)
            if isinstance(module, nn.Linear | nn.modules.conv._ConvNd) and name == "weight":
                weight.copy_(noise * (1.5 / weight[0].numel()) ** 0.5)
            elif "bias" not in name and weight.abs().max() < 0.1:
                weight.copy_(0.3 * noise)
            elif weight.min() == weight.max():
                weight.add_(0.1 * noise)


@torch.no_grad()
def calibrate(model, inputs):
    """Give each batch norm the statistics of its inputs, so that the signal keeps its size."""

    def adopt(norm, arguments):
        values = arguments[0].transpose(0, 1).flatten(1)
        variance = values.var(1, correction=0)
        norm.running_mean.copy_(values.mean(1))
        # Few samples can give a channel almost no variance, which would magnify rounding.
        norm.running_var.copy_(variance + 0.25 * values.square().mean() + 1e-3)

    norms = [each for each in model.modules() if getattr(each, "running_var", None) is not None]
    hooks = [norm.register_forward_pre_hook(adopt) for norm in norms]
    if hooks:
        model(*inputs)
    for hook in hooks:
        hook.remove()
