"""Settles a sweep's errors against plain exports: the first sample of each op and rule.

Usage: python -m benchmarks.sweep_audit SWEEP.sarif. Of the missing translations, every tenth is
taken. The exit status is 1 if a plain export does not show some failure.
"""

import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import torch

import opcheck
from opcheck.batch.sweep.job import SampleModule
from opcheck.batch.sweep.samples import samples_of
from opcheck.fx.tensors import as_real, tensors_in
from opcheck.isolation.quiet import quiet
from opcheck.results import rules


def plain_export_fault(sample, opset):
    module, inputs = SampleModule(sample).eval(), (tensors_in((sample.args, sample.kwargs)),)
    try:
        with quiet(), torch.no_grad():
            actual = torch.onnx.export(module, inputs, opset_version=opset)(*inputs)
            expected = [as_real(torch.as_tensor(value)) for value in module(*inputs)]
    except Exception as error:
        return f"raises {type(error).__name__}"
    try:
        for got, want in zip(actual, expected, strict=True):
            rtol = {torch.float32: 1e-5, torch.float64: 1e-12}.get(want.dtype, 0)
            torch.testing.assert_close(got, want, rtol=rtol, atol=0, equal_nan=True)
    except (AssertionError, ValueError):
        return "differs"
    return None


def main(log):
    (run,) = opcheck.Report.load(log).runs
    first = {}
    for result in run.results:
        if result.level == "error":
            first.setdefault((result.op, result.rule_id), result)
    missing = [r for r in first.values() if r.rule_id == rules.UNTRANSLATABLE.id]
    chosen = [r for r in first.values() if r not in missing] + missing[::10]

    unseen = 0
    for result in chosen:
        name = result.sample.partition("[")[0]
        torch.manual_seed(run.seed)
        samples = samples_of(name, getattr(torch, run.sweep.dtype), 12, run.sweep.translated)
        sample = next(each for each in samples if each.name == result.sample)
        if not plain_export_fault(sample, run.sweep.opset):
            unseen += 1
            print(f"NOT SEEN: {result.message}", flush=True)
    print(f"{len(chosen) - unseen} of {len(chosen)} failures show in a plain export")
    return 1 if unseen else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
