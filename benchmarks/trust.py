"""Checks every architecture, static and dynamic, in float32 and float16, at opsets 18 to 23.

Each fail is settled against a plain export, run in ONNX Runtime without opcheck. The exit status is
1 if a verdict is not borne out. Arguments narrow the run to some families or targets;
--all runs all four variants of each family.
"""

import os
import sys
import time

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import torch

import opcheck
from benchmarks import architectures
from opcheck.isolation.quiet import quiet

OPSETS = range(18, 24)


def variants(every):
    """Two variants of each family, which between them are static, dynamic, float32 and float16."""
    for turn in range(4 if every else 2):
        for index, family in enumerate(architectures.FAMILIES):
            dynamic, half = turn % 2 == 0, (index + turn + turn // 2) % 2 == 1
            # PyTorch itself has no float16 FFT on the CPU.
            half = half and family != "fnet"
            opset = OPSETS[(index // 2 + turn) % len(OPSETS)]
            yield family, architectures.target_name(family, dynamic, half, opset)


def plain_export_fault(model, args, settings):
    """What a user would see without opcheck, on the example inputs, or None."""
    try:
        with quiet():
            actual = torch.onnx.export(model, args, **settings)(*args)
            expected = torch.utils._pytree.tree_leaves(model(*args))
    except Exception as error:
        return f"raises {type(error).__name__}"
    for got, want in zip(actual, expected, strict=True):
        limit = 0.05 if want.dtype == torch.float16 else 1e-3
        if got.shape != want.shape:
            return "wrong shape"
        if not (got.double() - want.double()).norm() <= limit * want.double().norm():
            return "wrong values"
    return None


def main(wanted, every):
    unsettled = 0
    for family, name in variants(every):
        if wanted and family not in wanted and name not in wanted:
            continue
        start = time.monotonic()
        with quiet():
            model, args, settings = getattr(architectures, name)()
        report = opcheck.check(
            model, args, options=opcheck.Options(reproductions=False), **settings
        )
        report.save(f"reports/architectures/{name}.sarif")
        (run,) = report.runs
        errors = sorted(
            {f"{r.op or 'model'}@{r.stage}/{r.probe}" for r in run.results if r.level == "error"}
        )
        verdict = "right" if report.ok else f"status {report.status}"
        if errors:
            fault = plain_export_fault(model, args, settings)
            verdict = f"confirmed ({fault})" if fault else "NOT SEEN on the example inputs"
        unsettled += not (report.ok or verdict.startswith("confirmed"))
        bypassed = sorted({f"{r.op or 'model'}:{r.reason}" for r in run.results if r.reason})
        warned = sorted({r.op or "model" for r in run.results if r.level == "warning"})
        print(
            f"{name}: {verdict}; {len(run.nodes)} nodes, {time.monotonic() - start:.0f} s",
            *(
                f"{k}={v}"
                for k, v in [("fail", errors), ("bypass", bypassed), ("warn", warned)]
                if v
            ),
            flush=True,
        )
    return 1 if unsettled else 0


if __name__ == "__main__":
    sys.exit(main(set(sys.argv[1:]) - {"--all"}, "--all" in sys.argv))
