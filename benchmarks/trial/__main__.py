"""Puts each model through ``check``, a failing one through ``fix``, and versions of its file
through ``compare``. A plain run settles each verdict. A rerun skips the steps that have a record.

The exit status is 1 if a verdict is not borne out, and 4 if the time ran out first.
"""

import argparse
import functools
import gc
import importlib
import sys
import time
from pathlib import Path

import torch

from benchmarks.trial import limits, models, steps, tally


def warm_up():
    """Pay once, before any fork, for what the first models and the first export import."""
    torch.set_num_threads(1)
    models.subject("diffusers_dit")
    models.subject("transformers_ernie")
    shapes = ({0: "batch"},)
    layer = torch.nn.Linear(2, 2).eval()
    torch.onnx.export(layer, (torch.ones(2, 2),), dynamic_shapes=shapes, verbose=False)
    for module in ("api.child.checker", "api.child.mender", "checks.file.pipeline"):
        importlib.import_module(f"opcheck.{module}")
    gc.freeze()


def compared(name, place):
    """A planted fault for all, narrow files for one in two, and the browser for one in four."""
    if name.startswith("generator"):
        return ["planted"]
    every = {"planted": (1, 0), "float16": (2, 0), "int8": (2, 0), "web": (4, 1)}
    every["torchscript"] = (8, 3)
    return [step for step, (period, phase) in every.items() if place % period == phase]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these models")
    parser.add_argument("--earlier", action="store_true", help="check and fix the earlier 215")
    parser.add_argument("--folder", type=Path, default=Path("reports/trial"))
    parser.add_argument("--minutes", type=float, default=1e9, help="start no step after this")
    parser.add_argument("--step-seconds", type=int, default=180)
    parser.add_argument("--step-gb", type=int, default=12)
    flags = parser.parse_args()
    deadline = time.monotonic() + 60 * flags.minutes
    everything = models.names(flags.earlier)
    single_calls = [name for name in everything if not name.startswith("generator")]
    warm_up()
    for name in flags.names or everything:
        folder = flags.folder / name
        folder.mkdir(parents=True, exist_ok=True)
        place = single_calls.index(name) if name in single_calls else 0
        while step := steps.pending(folder, [] if flags.earlier else compared(name, place)):
            if time.monotonic() > deadline:
                return 4
            work = functools.partial(steps.run, name, folder, step)
            log = folder / f"{step}.log"
            if cause := limits.in_child(work, log, flags.step_seconds, flags.step_gb):
                steps.write(folder, step, {"unfinished": cause})
            print(name, step, tally.outcome(folder, step), flush=True)
    return tally.main(flags.folder)


if __name__ == "__main__":
    sys.exit(main())
