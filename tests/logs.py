"""Hand-made reports, and job functions, for tests that need no torch."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from msgspec.structs import replace

from opcheck import Report, Run
from opcheck.results import messages, rules
from opcheck.results.base import Location
from opcheck.results.records import GraphNode, Sweep

GELU = "aten.gelu.default"


def at(code="y = gelu(x)", line=3, path="model.py"):
    return Location(os.path.abspath(path), line, "forward", code)


def finding(rule=rules.WRONG_VALUES, probe="example", stage="translation", **fields):
    level = "warning" if probe == "edge" else rule.level
    symptom = fields.pop("symptom", "gives wrong values")
    return messages.finding(rule, symptom, level=level, stage=stage, probe=probe, **fields)


def fail(node="gelu", op=GELU, findings=None, **fields):
    fields.setdefault("location", None if "sample" in fields else at())
    return messages.failed(findings or [finding()], "node", node=node, op=op, **fields)


def ok(node="gelu", op=GELU, **fields):
    return messages.passed(rules.NODE_PASS, "node", node=node, op=op, **fields)


def bypass(node="gelu", op=GELU, rule=rules.TOO_LARGE, **fields):
    return messages.bypassed(rule, "node", node=node, op=op, **fields)


def model_ok():
    return messages.passed(rules.MODEL_PASS, "model", compared_on=("example",))


def model_fail(*suspects, stage="translation", rule=rules.MODEL_MISMATCH, **fields):
    found = finding(rule, stage=stage, suspects=suspects, **fields)
    return messages.failed([found], "model", compared_on=("example",))


def run(*results, model="Model", **fields):
    """As in a real run, a pass has its location in the graph alone."""
    graph = tuple(
        GraphNode(name=r.node, kind="call_function", target=r.op, location=r.location)
        for r in results
        if r.node and r.location
    )
    results = tuple(replace(r, location=None) if r.verdict == "pass" else r for r in results)
    fields = {"runtime": "onnxruntime", "root": os.getcwd(), **fields}
    return Run(model=model, results=results, graph=graph, **fields)


def sampled(make, sample, op=GELU, **fields):
    return make(f"{sample}/node", op, sample=sample, **fields)


def sweep(*results, **fields):
    return run(*results, model="sweep", sweep=Sweep(dtype="float32", opset=20), **fields)


def saved(name, *runs):
    Report(runs).save(name)
    return name


def sarif(path):
    """The log's JSON, checked against the official schema if OPCHECK_SARIF_SCHEMA names it."""
    log = json.loads(Path(path).read_bytes())
    if schema := os.environ.get("OPCHECK_SARIF_SCHEMA"):
        import jsonschema

        jsonschema.Draft4Validator(json.loads(Path(schema).read_bytes())).validate(log)
    return log


def job(name, then="finish"):
    """Notes its process in ``<name>.started``, then behaves as told."""
    with Path(f"{name}.started").open("a") as starts:
        print(os.getpid(), file=starts)
    if then == "abort":
        print("last words", flush=True)
        os.abort()
    if then == "raise":
        raise KeyError("no weights")
    if then == "exit":
        os._exit(0)
    if then == "import":
        sys.path.insert(0, os.getcwd())
        __import__(name)
    if then == "ask":
        input()
    if then == "hog":
        hog = "import time; memory = b'x' * 400_000_000; time.sleep(60)"
        child = subprocess.Popen([sys.executable, "-c", hog], start_new_session=True)
        Path("hog.pid").write_text(str(child.pid))
        child.wait()
    while then == "wait" and not Path("go").exists():
        time.sleep(0.05)
    if then == "sweep":
        return Report((sweep(sampled(ok, f"{name}[0]"), sampled(fail, f"{name}[1]")),))
    failed = fail(findings=[finding(reproduction=f"repros/{name}")])
    return Report((run(failed, model=name),), {f"repros/{name}/repro.py": name.encode()})
