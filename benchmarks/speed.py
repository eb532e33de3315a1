"""What the checks cost. Every figure is a median, and every ratio is from one process.

Arguments choose parts: flag, nodes, peer, fresh, scaling, help, sweep. By default all run.
"""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime
import psutil
import torch
from torch.onnx.verification import verify_onnx_program

import opcheck
from benchmarks import pretrained
from opcheck.checks.nodes.program import check_program
from opcheck.checks.nodes.runner import NodeRunner
from opcheck.checks.record import RunRecord
from opcheck.exporter.steps import Exporter
from opcheck.fx.program import Program
from opcheck.isolation.quiet import quiet
from opcheck.models.dynamo import OnnxLowering
from opcheck.runtimes.worker.client import Worker

MODELS = ("resnet50", "resnet50_backbone", "bert", "gpt2", "whisper_tiny")
REPEATS = 3
OPCHECK = [sys.executable, "-m", "opcheck"]


def seconds(action):
    start = time.perf_counter()
    with quiet():
        action()
    return time.perf_counter() - start


def medians(*actions, repeats=REPEATS):
    """The actions take turns, so that a slow spell of the machine hits all alike."""
    rounds = [[seconds(action) for action in actions] for _ in range(repeats)]
    return [statistics.median(column) for column in zip(*rounds, strict=True)]


def build(name):
    with quiet():
        return STACKS[name]() if name in STACKS else getattr(pretrained, name)()[:2]


def export(model, args, checked):
    with tempfile.TemporaryDirectory() as folder:
        flag = checked and opcheck.Options(log=Path(folder, "log.sarif"))
        program = opcheck.export(model, args, Path(folder, "model.onnx"), op_level_debug=flag)
    if checked and not (program.diagnostics.ok and program.diagnostics.runs[0].coverage == 1):
        raise SystemExit(f"Not a full, clean check:\n{program.diagnostics}")
    return program


def cpu_seconds():
    """Of this process, and of the children that have ended."""
    return sum(os.times()[:4])


def flag():
    ratios = []
    for name in MODELS:
        model, args = build(name)
        used = {False: [], True: []}

        def measured(checked, model=model, args=args, used=used):
            start = cpu_seconds()
            export(model, args, checked)
            used[checked].append(cpu_seconds() - start)

        seconds(lambda: export(model, args, False))  # noqa: B023
        plain, checked = medians(lambda: measured(False), lambda: measured(True))
        ratios.append(checked / plain)
        cpu = [statistics.median(used[checked]) for checked in (False, True)]
        print(
            f"flag {name}: plain {plain:.1f} s, checked {checked:.1f} s, ratio {ratios[-1]:.2f};"
            f" CPU {cpu[0]:.1f} s and {cpu[1]:.1f} s"
        )
    print(f"flag: geometric mean {statistics.geometric_mean(ratios):.2f}")


def nodes():
    for name in ("resnet50", "distilbert"):
        nodes_of(name)


def nodes_of(name):
    model, args = build(name)
    with quiet():
        program = torch.onnx.export(model, args)
    exporter = Exporter({})
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    feeds = {i.name: x.numpy() for i, x in zip(session.get_inputs(), args, strict=True)}

    def walk():
        """Nothing is kept between repeats: lowering and every session are paid for."""
        with Worker("onnxruntime", {}) as worker, torch.no_grad():
            worker.describe()
            start = time.perf_counter()
            options = opcheck.Options(probes=["example"])
            runner = NodeRunner(OnnxLowering(exporter), worker, options)
            check_program(Program(program.exported_program), args, runner, RunRecord(name, options))
            return time.perf_counter() - start

    with quiet(), torch.no_grad():
        ours = statistics.median(walk() for _ in range(2 * REPEATS - 1))
        floor = sum(medians(lambda: model(*args), lambda: session.run(None, feeds), repeats=7))
    print(f"nodes {name}: {ours:.2f} s; floor {floor:.2f} s, ratio {ours / floor:.1f}")


def peer():
    """It takes minutes, so it is timed once."""
    model, args = build("resnet50")
    with quiet():
        program = torch.onnx.export(model, args)
    taken = seconds(lambda: verify_onnx_program(program, args, compare_intermediates=True))
    print(f"peer resnet50: verify_onnx_program {taken:.0f} s")


def fresh_process(name, checked):
    """Its seconds, and its peak GB with all its children. Pages that they share count once."""
    arguments = [sys.executable, "-m", "benchmarks.speed", "--once", name, str(int(checked))]
    start, child, peak = time.perf_counter(), psutil.Popen(arguments), 0
    while child.poll() is None:
        with contextlib.suppress(psutil.Error):
            family = [child, *child.children(recursive=True)]
            peak = max(peak, sum(process.memory_full_info().pss for process in family))
        time.sleep(0.25)
    if child.returncode:
        raise SystemExit(f"{name} failed")
    return time.perf_counter() - start, peak / 1e9


def fresh():
    for name in MODELS:
        (short, plain), (long, checked) = fresh_process(name, False), fresh_process(name, True)
        print(
            f"fresh {name}: {short:.1f} s and {long:.1f} s, ratio {long / short:.2f}; plain"
            f" {plain:.2f} GB, checked {checked:.2f}, ratio {checked / plain:.1f}"
        )


def stack(layers, batch):
    torch.manual_seed(0)
    blocks = [
        torch.nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True) for _ in range(layers)
    ]
    return torch.nn.Sequential(*blocks).eval(), (torch.randn(batch, 128, 256),)


STACKS = {
    "base": lambda: stack(2, 8),
    "deep": lambda: stack(20, 8),
    "wide": lambda: stack(2, 80),
}


def scaling():
    """The time is that of the checks alone, without the export's."""
    with quiet():
        programs = [torch.onnx.export(*build(name)) for name in STACKS]
    base, deep, wide = medians(*(lambda p=program: opcheck.check(p) for program in programs))
    print(f"scaling: {base:.2f} s; 10 times the layers {deep / base:.1f} times as long")
    growth = fresh_process("wide", True)[1] / fresh_process("base", True)[1]
    print(f"scaling: 10 times the batch {wide / base:.1f} times as long, {growth:.1f} the memory")


def help_time():
    (taken,) = medians(lambda: subprocess.run([*OPCHECK, "--help"], capture_output=True), repeats=9)
    print(f"help: {taken:.2f} s")


def sweep():
    start = time.perf_counter()
    finished = subprocess.run([*OPCHECK, "sweep", "--jobs", "2"], capture_output=True, text=True)
    (coverage,) = (line for line in finished.stdout.splitlines() if "aten overloads" in line)
    print(f"sweep: {(time.perf_counter() - start) / 60:.1f} min; {coverage}")


PARTS = {
    "flag": flag,
    "nodes": nodes,
    "peer": peer,
    "fresh": fresh,
    "scaling": scaling,
    "help": help_time,
    "sweep": sweep,
}

if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    if sys.argv[1:2] == ["--once"]:
        seconds(lambda: export(*build(sys.argv[2]), checked=sys.argv[3] == "1"))
    else:
        for part in sys.argv[1:] or PARTS:
            PARTS[part]()
