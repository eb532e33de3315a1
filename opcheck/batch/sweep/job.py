"""One job of a sweep: some operators, in one dtype and opset."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from msgspec.structs import replace

from opcheck.batch.sweep import mending
from opcheck.batch.sweep.samples import Sample, samples_of
from opcheck.checks.nodes.program import check_program
from opcheck.checks.nodes.runner import NodeRunner
from opcheck.checks.record import RunRecord
from opcheck.config.options import Options
from opcheck.exporter.private import pytree
from opcheck.exporter.steps import Exporter
from opcheck.fx import source, tensors
from opcheck.isolation.quiet import quiet
from opcheck.mend.builder import Blocked, Builder
from opcheck.mend.plan import Plan
from opcheck.models.dynamo import OnnxLowering
from opcheck.models.route import ExportFailure
from opcheck.models.subject import Subject
from opcheck.report import Report
from opcheck.results import messages
from opcheck.results.records import Result, Sweep
from opcheck.runtimes.worker.client import Worker
from opcheck.support.errors import root_cause

_MOST_TRIED_ONE_BY_ONE = 3


def run_name(dtype: str, opset: int) -> str:
    return f"sweep-{dtype}-opset{opset}"


def sweep_job(
    names: Sequence[str], dtype: str, opset: int, most: int, options: dict[str, Any]
) -> Report:
    chosen = Options(**options)
    exporter = Exporter({"opset_version": opset})
    translated = exporter.translated_aten_ops()
    record = RunRecord(run_name(dtype, opset), chosen)
    # Jobs run side by side, and the samples are too small to gain from threads.
    torch.set_num_threads(1)
    with Worker(chosen.runtime, chosen.runtime_settings) as worker, quiet(), torch.no_grad():
        record.runtime = worker.describe()
        for name in names:
            torch.manual_seed(chosen.seed)
            with record.guard(f"sweeping {name}"):
                samples = samples_of(name, getattr(torch, dtype), most, translated)
                runner = NodeRunner(OnnxLowering(exporter), worker, chosen)
                record.results += _check(samples, runner, record)
    return record.report(sweep=Sweep(dtype=dtype, opset=opset, translated=translated))


class SampleModule(torch.nn.Module):
    """A sample as a module, so that each node's module path says which sample it is from."""

    def __init__(self, sample: Sample) -> None:
        super().__init__()
        self.sample = sample
        self.leaves, self.structure = pytree.tree_flatten((sample.args, sample.kwargs))

    def forward(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        given = iter(inputs)
        leaves = [next(given) if torch.is_tensor(leaf) else leaf for leaf in self.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        returned = tensors.leaves(self.sample.function(*args, **kwargs))
        return [value for value in returned if value is not None]


class _Batch(torch.nn.ModuleList):
    """An export costs much the same for one sample as for a dozen."""

    def forward(self, inputs: Sequence[Sequence[torch.Tensor]]) -> list[Any]:
        return [call(each) for call, each in zip(self, inputs, strict=True)]


def _check(samples: Sequence[Sample], runner: NodeRunner, record: RunRecord) -> Iterator[Result]:
    if not samples:
        return
    inputs = [[t.detach().clone() for t in tensors.tensors_in((s.args, s.kwargs))] for s in samples]
    builder = Builder(Subject(_Batch(map(SampleModule, samples)), (inputs,), runner.exporter))
    try:
        program = builder.program(Plan())
    except Blocked as blocked:
        if len(samples) == 1:
            result = _raised(samples[0], blocked.stage, blocked.error)
            done = (
                mending.past_error(builder, blocked, runner, record) if runner.options.fix else ""
            )
            yield mending.as_mended(result, done)
        else:
            size = 1 if len(samples) <= _MOST_TRIED_ONE_BY_ONE else (len(samples) + 1) // 2
            for start in range(0, len(samples), size):
                yield from _check(samples[start : start + size], runner, record)
        return

    verdicts = check_program(program, list(itertools.chain(*inputs)), runner, record)
    cures = mending.cures(builder, verdicts, record) if runner.options.fix else {}
    for site in program.sites:
        position = source.module_of(site.node).partition(".")[0]
        sample = samples[int(position or 0)].name
        result = verdicts.result(site, name=f"{sample}/{site.name}")
        result = mending.as_mended(result, cures.get(site, ""))
        yield replace(result, sample=sample, module="", location=None, stack=())


def _raised(sample: Sample, stage: str, error: Exception) -> Result:
    difference = ExportFailure(stage, root_cause(error)).difference
    finding = difference.finding(stage=stage, probe="example", party="pytorch")
    inputs = tuple(str(tensors.info(t)) for t in tensors.tensors_in((sample.args, sample.kwargs)))
    fields = {"node": f"{sample.name}/export", "op": sample.op, "sample": sample.name}
    return messages.failed([finding], "node", inputs=inputs, **fields)
