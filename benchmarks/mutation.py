"""Plants each mutant in a small model, and counts those caught and the innocent nodes blamed."""

import sys

import torch
from torch import nn
from torch.nn import functional

import opcheck
from benchmarks.mutants import MUTANTS


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(50, 16)
        self.norm = nn.LayerNorm(16, eps=1e-12)
        self.project = nn.Linear(16, 16)

    def forward(self, ids):
        x = self.norm(self.embedding(ids))
        x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
        heads = self.project(x).view(1, 8, 2, 8).transpose(1, 2)
        heads = functional.scaled_dot_product_attention(heads, heads.cos(), heads, is_causal=True)
        weights = (heads @ heads.transpose(-1, -2)).softmax(-1)
        return functional.gelu(heads) + functional.silu(weights).tanh()


class Vision(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3, padding=1)
        self.batch_norm = nn.BatchNorm2d(4)
        self.group_norm = nn.GroupNorm(2, 4, eps=1e-6)

    def forward(self, image):
        x = functional.pad(image, (1, 2, 1, 2), mode="reflect")
        x = functional.leaky_relu(self.batch_norm(self.conv(x)), 0.1)
        x = functional.hardtanh(self.group_norm(x), 0, 6) * functional.hardsigmoid(x)
        x = functional.avg_pool2d(functional.max_pool2d(x, 3, 2, 1), 3, 1, 1, False, False)
        x = functional.interpolate(x, size=(9, 9), mode="nearest")
        return functional.interpolate(x, size=(12, 12), mode="bilinear").sigmoid()


class Routing(nn.Module):
    def forward(self, scores, positions):
        best, _ = scores.topk(3)
        buckets = (positions // 4) % 3
        x = torch.sub(scores.cumsum(-1), scores.flip(-1).roll(1, -1), alpha=1.01)
        x = torch.cat([x.gather(-1, buckets), x.triu(1)], -1)
        return best.exp(), x.clamp(-3, 3).round()


def hosts():
    torch.manual_seed(0)
    return [
        (Decoder().eval(), (torch.randint(50, (1, 8)),)),
        (Vision().eval(), (torch.randn(1, 3, 9, 9),)),
        (Routing().eval(), (torch.randn(6, 6), torch.arange(36).view(6, 6))),
    ]


def main():
    options = opcheck.Options(reproductions=False)
    host_of = {}
    for model, args in hosts():
        report = opcheck.check(model, args, options=options)
        if not report.ok or any(result.verdict != "pass" for result in report.results):
            sys.exit(f"The unchanged {type(model).__name__} does not pass:\n{report}")
        for result in report.runs[0].nodes:
            host_of.setdefault(result.op, (model, args))

    caught = innocent = 0
    for name, (op, mutant) in MUTANTS.items():
        report = opcheck.check(
            *host_of[str(op)], options=options, custom_translation_table={op: mutant}
        )
        blamed = [result for result in report.runs[0].nodes if result.verdict == "fail"]
        # A mutant that does not even run would be caught by anything, so it does not count.
        found = [r for r in blamed if r.op == str(op) and r.level == "error" and r.mismatch]
        others = [result.node for result in blamed if result.op != str(op)]
        caught += bool(found)
        innocent += len(others)
        outcome = (
            f"caught by {found[0].probe}" if found else f"MISSED {[r.message for r in blamed]}"
        )
        print(f"{name}: {outcome}", *(f"BLAMED {node}" for node in others), flush=True)
    print(f"caught {caught} of {len(MUTANTS)}; innocent nodes blamed: {innocent}")
    return 0 if caught == len(MUTANTS) and not innocent else 1


if __name__ == "__main__":
    sys.exit(main())
