"""Puts each model through ``check``, a failing one through ``fix``, and every fourth through
``compare``, and settles each verdict by a plain run. A rerun skips the steps that have a record.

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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these models")
    parser.add_argument("--folder", type=Path, default=Path("reports/trial"))
    parser.add_argument("--minutes", type=float, default=1e9, help="start no step after this")
    parser.add_argument("--step-seconds", type=int, default=120)
    parser.add_argument("--step-gb", type=int, default=12)
    flags = parser.parse_args()
    deadline = time.monotonic() + 60 * flags.minutes
    everything = models.names()
    warm_up()
    for name in flags.names or everything:
        folder = flags.folder / name
        folder.mkdir(parents=True, exist_ok=True)
        while step := steps.pending(folder, everything.index(name) % 4 == 0):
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
