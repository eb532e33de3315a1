"""Dividing a sweep into jobs."""

import dataclasses
from collections.abc import Sequence

import torch

from opcheck.batch.jobs.job import Job
from opcheck.batch.sweep.extra_samples import EXTRA_ARGUMENTS
from opcheck.batch.sweep.job import run_name
from opcheck.batch.sweep.samples import operators
from opcheck.config.options import Options, matches
from opcheck.exporter.steps import Exporter
from opcheck.results.records import Run, Sweep
from opcheck.support.errors import InputError, unknown

DTYPES = (
    *("float32", "float16", "bfloat16", "float64", "complex64", "complex128"),
    *("int64", "int32", "int16", "int8", "uint8", "bool"),
)
# Each job pays some seconds to import torch and its samples.
_OPERATORS_PER_JOB = 60
_OPSETS = range(13, 26)


def plan(
    patterns: Sequence[str],
    dtypes: Sequence[str],
    opsets: Sequence[int],
    most: int,
    options: Options,
) -> list[Job]:
    for dtype in dtypes:
        if dtype not in DTYPES:
            raise unknown("dtype", dtype, DTYPES)
    for opset in opsets:
        if opset not in _OPSETS:
            raise InputError(f"--opset must be from {_OPSETS[0]} to {_OPSETS[-1]}, not {opset}.")
    selected = _select(patterns)
    jobs = []
    for dtype in dict.fromkeys(dtypes):
        names = [n for n in selected if _has_samples(n, getattr(torch, dtype))]
        count = -(-len(names) // _OPERATORS_PER_JOB)
        for opset in dict.fromkeys(opsets or [Exporter({}).opset]):
            sweep = Sweep(dtype=dtype, opset=opset)
            blank = Run(model=run_name(dtype, opset), runtime=options.runtime, sweep=sweep)
            shared = {"dtype": dtype, "opset": opset, "options": dataclasses.asdict(options)}
            jobs += [
                Job(
                    name=f"{blank.model} on {options.runtime}, part {part + 1} of {count}",
                    function="opcheck.batch.sweep.job:sweep_job",
                    arguments={"names": names[part::count], "most": most, **shared},
                    blank_runs=(blank,),
                )
                for part in range(count)
            ]
    if not jobs:
        raise InputError(f"PyTorch has no {' or '.join(dtypes)} samples for these operators.")
    return jobs


def _has_samples(name: str, dtype: torch.dtype) -> bool:
    if name in EXTRA_ARGUMENTS:
        return dtype.is_floating_point
    return bool(operators()[name].supports_dtype(dtype, "cpu"))


def _select(patterns: Sequence[str]) -> list[str]:
    """A pattern may give the OpInfo's name, its last part, or the aten name."""
    spellings = {
        name: (name, info.name.rpartition(".")[2], f"aten.{info.aten_name or info.name}")
        for name, info in operators().items()
    }
    spellings.update({op: (op, op.split(".")[1], op) for op in EXTRA_ARGUMENTS})
    selected: set[str] = set()
    for pattern in patterns or ["*"]:
        found = [n for n, names in spellings.items() if any(matches(s, pattern) for s in names)]
        if not found:
            raise InputError(f"No operator sample of PyTorch's matches {pattern!r}.")
        selected.update(found)
    return sorted(selected)
