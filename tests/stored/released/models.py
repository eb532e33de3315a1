import torch

aten = torch.ops.aten


class Pooling(torch.nn.Module):
    def forward(self, x):
        return torch.nn.functional.avg_pool2d(x, 2, divisor_override=3)


class Mixed(torch.nn.Module):
    def forward(self, x):
        return x.neg(), x.abs(), torch.rand_like(x)


class Raises(torch.nn.Module):
    def forward(self, x):
        raise KeyError("secret_0451")


class RaisesEagerly(torch.nn.Module):
    def forward(self, x):
        if not torch.compiler.is_exporting():
            raise ValueError("secret_0451")
        return x.sin()


class Cumprod(torch.nn.Module):
    def forward(self, x):
        return x.cumprod(0)
