"""Checks every architecture, static and dynamic, in float32 and float16, at opsets 18 to 23.

Each fail is settled against a plain export, run in ONNX Runtime without opcheck, and then mended.
The exit status is 1 if a verdict is not borne out, or a check has no node results. Arguments narrow
the run to some families or targets; --all runs all four variants of each family.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime
import torch

import opcheck
from benchmarks import architectures
from opcheck.isolation.quiet import quiet

OPSETS = range(18, 24)
OPTIONS = opcheck.Options(reproductions=False)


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
    except Exception as error:
        return f"raises {type(error).__name__}"
    return difference(actual, model, args)


def mending(model, args, settings):
    """How ``fix`` fares. Its file is settled without opcheck too."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "fixed.onnx")
        if not opcheck.fix(model, args, path, options=OPTIONS, **settings).ok:
            return "not mended"
        session = onnxruntime.InferenceSession(path)
        feeds = {each.name: x.numpy() for each, x in zip(session.get_inputs(), args, strict=True)}
        fault = difference(map(torch.from_numpy, session.run(None, feeds)), model, args)
    return f"FALSELY MENDED ({fault})" if fault else "mended"


def difference(actual, model, args):
    with quiet():
        expected = torch.utils._pytree.tree_leaves(model(*args))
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
        report = opcheck.check(model, args, options=OPTIONS, **settings)
        report.save(f"reports/architectures/{name}.sarif")
        (run,) = report.runs
        errors = sorted(
            {f"{r.op or 'model'}@{r.stage}/{r.probe}" for r in run.results if r.level == "error"}
        )
        verdict = "right" if report.ok else f"status {report.status}"
        if errors:
            fault = plain_export_fault(model, args, settings)
            verdict = f"confirmed ({fault})" if fault else "NOT SEEN on the example inputs"
            verdict += f", {mending(model, args, settings)}"
        is_settled = report.ok or (verdict.startswith("confirmed") and "FALSELY" not in verdict)
        unsettled += not (is_settled and run.nodes)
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
