"""Small models, planted faults and shortcuts that many tests share."""

import contextlib
import inspect
import io
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch
from onnxscript import opset20 as op

import opcheck
from opcheck import cli

PROJECT = Path(__file__).parent.parent
aten = torch.ops.aten


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


class Mlp(torch.nn.Module):
    def __init__(self, layers=2):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.ModuleList(torch.nn.Linear(8, 8) for _ in range(layers))

    def forward(self, x):
        for layer in self.layers:
            x = torch.nn.functional.gelu(layer(x))
        return x


def tanh_gelu(self, approximate: str = "none"):
    return op.Gelu(self, approximate="tanh")


WRONG_GELU = {aten.gelu.default: tanh_gelu}


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def named_as_in_aten(table):
    """Up to 2.10, torch passes over a translation whose parameters are not named like the op's."""
    for target, entry in table.items() if table and torch.__version__ < "2.11" else ():
        if isinstance(target, torch._ops.HigherOrderOperator):  # It has no schema.
            continue
        for function in filter(inspect.isfunction, entry if isinstance(entry, list) else [entry]):
            own = inspect.signature(function).parameters.values()
            names = [each.name for each in target._schema.arguments]
            renamed = [each.replace(name=name) for each, name in zip(own, names, strict=False)]
            if all(each.kind is each.POSITIONAL_OR_KEYWORD for each in own):
                function.__signature__ = inspect.Signature(renamed)
    return table


def check(model, *args, table=None, export=None, **options):
    """``opcheck.check`` on a module or a function. Reproductions are slow, so they are opt-in."""
    module = model.eval() if isinstance(model, torch.nn.Module) else Function(model).eval()
    report = opcheck.check(
        module,
        args,
        options=opcheck.Options(**{"reproductions": False, **options}),
        custom_translation_table=named_as_in_aten(table),
        **(export or {}),
    )
    assert not report.runs[0].errors, report.runs[0].errors
    return report


def fails(report, scope="node"):
    return [r for r in report.results if r.verdict == "fail" and r.scope == scope]


def command(*arguments):
    """Run the command in this process, which saves importing torch again."""
    argv = ["opcheck", *map(str, arguments)]
    out, err, status = io.StringIO(), io.StringIO(), 0
    handler = signal.getsignal(signal.SIGTERM)
    with (
        mock.patch.object(sys, "argv", argv),
        mock.patch.object(sys, "path", list(sys.path)),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            cli.main()
        except SystemExit as leaving:
            status = leaving.code or 0
        finally:
            signal.signal(signal.SIGTERM, handler)
    return subprocess.CompletedProcess(argv, status, out.getvalue(), err.getvalue())


def python(*arguments, **settings):
    """Run a fresh interpreter."""
    argv = [sys.executable, *map(str, arguments)]
    return subprocess.run(argv, capture_output=True, text=True, timeout=600, **settings)
