"""Times ``opcheck diff`` on two logs of 20,000 results. The target is 3 s.

The logs are generated: one pair like a sweep's, one like a huge model's, with its graph.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from opcheck import Report, Run
from opcheck.results import messages, rules
from opcheck.results.base import Location
from opcheck.results.records import Element, Finding, GraphNode, Mismatch, Sweep, ValueInfo

RESULTS = 20_000
TARGET_SECONDS = 3.0
REPEATS = 3
FINDING = Finding(
    rule_id=rules.WRONG_VALUES.id,
    level="error",
    stage="translation",
    probe="example",
    summary="gives wrong values",
    mismatch=Mismatch(
        output=0,
        count=9,
        total=64,
        max_error=0.5,
        excess=900.0,
        criterion="referee",
        elements=(Element((3, 4), 1.5, 1.0, 1e-5),) * 5,
        histogram=(1, 2, 3, 4, 5, 6, 7),
    ),
)


def generated(is_sweep, is_later):
    """A tenth of the nodes fail and a fiftieth are bypassed. Later, 200 verdicts have changed."""
    results, graph = [], []
    for index in range(RESULTS):
        op, sample = f"aten.op{index // 50}.default", f"op{index // 50}[{index % 50}]"
        fields = {"op": op, "node": f"{sample}/node", "sample": sample}
        if not is_sweep:
            line = index % 500 + 1 + 7 * is_later
            place = Location(os.path.abspath("model.py"), line, "forward", f"x = f{index % 500}(x)")
            fields = {"op": op, "node": f"node_{index + is_later}", "module": f"h.{index // 40}"}
            values = (ValueInfo("float32", (1, 128, 768), (98304, 768, 1)),)
            graph.append(
                GraphNode(
                    name=fields["node"],
                    kind="call_function",
                    target=op,
                    inputs=(f"node_{index - 1}",),
                    values=values,
                    module=fields["module"],
                    location=place,
                )
            )
        where = {} if is_sweep else {"location": place, "stack": (place,) * 3}
        if (index % 10 == 0) != (is_later and index % 200 < 2):
            results.append(messages.failed([FINDING], "node", **fields, **where))
        elif index % 50 == 7:
            results.append(messages.bypassed(rules.RANDOM, "node", **fields, **where))
        else:
            probes = ("example", "materialized")
            results.append(messages.passed(rules.NODE_PASS, "node", compared_on=probes, **fields))
    run = Run(
        model="generated",
        runtime="onnxruntime",
        results=tuple(results),
        graph=tuple(graph),
        root=os.getcwd(),
        sweep=Sweep(dtype="float32", opset=20) if is_sweep else None,
    )
    return Report((run,))


def timed(logs):
    """Wall and CPU seconds of the whole command, start-up included."""
    started, before = time.perf_counter(), os.times()
    command = [sys.executable, "-m", "opcheck", "diff", *logs]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    wall, after = time.perf_counter() - started, os.times()
    if "100 new, 0 lost, 100 fixed, 1900 unchanged" not in done.stdout:
        sys.exit(f"The diff is wrong:\n{done.stdout[-500:]}{done.stderr}")
    cpu = sum(getattr(after, k) - getattr(before, k) for k in ("children_user", "children_system"))
    return wall, cpu


def main():
    slowest = 0.0
    for kind in ("sweep", "model"):
        with tempfile.TemporaryDirectory() as folder:
            logs = [Path(folder, name) for name in ("old.sarif", "new.sarif")]
            for is_later, log in enumerate(logs):
                generated(kind == "sweep", bool(is_later)).save(log)
            wall, cpu = min(timed(logs) for _ in range(REPEATS))
            megabytes = logs[0].stat().st_size / 1e6
        print(f"{kind}: {RESULTS:,} results, {megabytes:.0f} MB: {wall:.2f} s, {cpu:.2f} s of CPU")
        slowest = max(slowest, cpu)
    sys.exit(slowest >= TARGET_SECONDS)


if __name__ == "__main__":
    main()
