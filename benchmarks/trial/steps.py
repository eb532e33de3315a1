"""One model's way through the trial. Each step leaves opcheck's verdict and a plain run's."""

import json
import time

import opcheck
from benchmarks.trial import models, plain, shipping

# By step: what it makes of a right file.
VERSIONS = {
    "planted": shipping.spoiled,
    "float16": shipping.halved,
    "int8": shipping.quantized,
    "web": shipping.in_one_piece,
}
COMPARED = ("torchscript", *VERSIONS)


def read(folder, record):
    path = folder / f"{record}.json"
    return json.loads(path.read_text()) if path.is_file() else None


def write(folder, record, content):
    scratch = folder / f"{record}.part"
    scratch.write_text(json.dumps(content, indent=1))
    scratch.replace(folder / f"{record}.json")


def pending(folder, compared):
    """The next step that lacks a record, or None."""
    steps = ["check"]
    if (read(folder, "check") or {}).get("status") == 1:
        steps.append("fix")
    for step in (*steps, *compared):
        record = read(folder, step)
        if record is None or ("status" in record and read(folder, f"{step}.plain") is None):
            return step
    return None


def run(name, folder, step):
    subject, path = models.subject(name), folder / f"{step}.onnx"
    if read(folder, step) is None:
        if obstacle := _prepare(subject, folder, step, path):
            write(folder, step, {"skipped": obstacle})
            return
        start = time.monotonic()
        report = _verdict(subject, step, path)
        report.save(folder / f"{step}.sarif")
        write(folder, step, {**_summary(report), "seconds": round(time.monotonic() - start, 1)})
    write(folder, f"{step}.plain", plain.settle(subject, path, on_web=step == "web"))


def _prepare(subject, folder, step, path):
    """Write the file that the step compares, or say why there is none."""
    try:
        if step == "torchscript":
            shipping.torchscript(subject, path)
        elif step in COMPARED:
            settled = {
                each: read(folder, f"{each}.plain") for each in ("check", "fix", "torchscript")
            }
            right = [each for each, found in settled.items() if found and plain.is_right(found)]
            if not right:
                return "no float32 file is right"
            VERSIONS[step](subject, folder / f"{right[0]}.onnx", path)
        else:
            path.unlink(missing_ok=True)
    except Exception as error:
        return f"{type(error).__name__}: {error}"[:400]
    return None


def _verdict(subject, step, path):
    model, args, settings = subject.target()
    options = opcheck.Options(
        reproductions=False, runtime="web" if step == "web" else "onnxruntime"
    )
    if step == "check":
        return opcheck.check(model, args, options=options, f=path, **settings)
    if step == "fix":
        return opcheck.fix(model, args, path, options=options, **settings)
    return opcheck.compare(model, args, path, options=options)


def _summary(report):
    run = report.runs[0]
    findings = {
        f"{each.level} {result.op or 'model'}@{each.stage}/{each.probe} {each.trigger}".strip()
        for result in run.results
        for each in result.findings
    }
    return {
        "status": report.status,
        "nodes": len(run.nodes),
        "findings": sorted(findings),
        "bypassed": sorted({f"{r.op or 'model'}: {r.reason}" for r in run.results if r.reason}),
        "errors": run.errors,
        "changes": [f"{each.op}: {each.done}" for each in run.mending.changes]
        if run.mending
        else [],
    }
