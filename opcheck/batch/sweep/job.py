"""One job of a sweep: some operators, in one dtype and opset."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from msgspec.structs import replace
from torch.utils import _pytree as pytree

from opcheck.batch.sweep.samples import Sample, samples_of
from opcheck.checks.findings import Findings
from opcheck.checks.nodes.activations import Walker
from opcheck.checks.nodes.observations import Ledger
from opcheck.checks.nodes.runner import Bench
from opcheck.checks.nodes.synthetic import MadeUpProbes
from opcheck.checks.nodes.verdicts import Verdicts
from opcheck.checks.session import package_versions, record
from opcheck.config.options import Options
from opcheck.exporter.steps import Exporter
from opcheck.fx import source, tensors
from opcheck.fx.program import Program
from opcheck.isolation import state as isolation
from opcheck.probes.shapes import DynamicAxes
from opcheck.report import Report
from opcheck.reporting.progress_bar import no_progress
from opcheck.results import messages, rules
from opcheck.results.records import Finding, Result, Sweep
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
    found = Findings(versions=package_versions())
    # Jobs run side by side, and the samples are too small to gain from threads.
    torch.set_num_threads(1)
    with (
        Worker(chosen.runtime, chosen.runtime_settings) as worker,
        isolation.quiet(),
        torch.no_grad(),
    ):
        description = worker.describe()
        found.versions.update(description.versions)
        found.runtime_settings = description.settings
        for name in names:
            torch.manual_seed(chosen.seed)
            try:
                samples = samples_of(name, getattr(torch, dtype), most, translated)
                found.results += _check(samples, Bench(exporter, worker, chosen), found.errors)
            except Exception as error:
                found.errors.append(f"while sweeping {name}: {root_cause(error)}")
    run = record(run_name(dtype, opset), chosen, {}, found)
    return Report((replace(run, sweep=Sweep(dtype=dtype, opset=opset, translated=translated)),))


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


def _check(samples: Sequence[Sample], bench: Bench, errors: list[str]) -> Iterator[Result]:
    if not samples:
        return
    inputs = [[t.detach().clone() for t in tensors.tensors_in((s.args, s.kwargs))] for s in samples]
    stage = "capture"
    try:
        captured = bench.exporter.capture(_Batch(map(SampleModule, samples)), (inputs,))
        stage = "decomposition"
        program = Program(bench.exporter.decompose(captured))
    except Exception as error:
        if len(samples) == 1:
            yield _raised(samples[0], stage, error)
        else:
            size = 1 if len(samples) <= _MOST_TRIED_ONE_BY_ONE else (len(samples) + 1) // 2
            for start in range(0, len(samples), size):
                yield from _check(samples[start : start + size], bench, errors)
        return

    ledger = Ledger(program.sites, bench)
    walker = Walker(program, bench, ledger)
    probes = bench.options.probes
    walker.find_untranslatable()
    if "example" in probes:
        walker.walk(list(itertools.chain(*inputs)), "example")
    made_up = MadeUpProbes(program, DynamicAxes(program, {}), bench, ledger, no_progress)
    if "materialized" in probes:
        made_up.materialized()
    if "edge" in probes:
        made_up.edge([], walker.constants)
    errors += ledger.errors

    verdicts = Verdicts(program, bench, ledger, None, None)
    verdicts.discount_unneeded_precision()
    for site in program.sites:
        position = source.module_of(site.node).partition(".")[0]
        sample = samples[int(position or 0)].name
        result = verdicts.result(site, name=f"{sample}/{site.name}")
        yield replace(result, sample=sample, module="", location=None, stack=())


def _raised(sample: Sample, stage: str, error: Exception) -> Result:
    finding = Finding(
        rule_id=rules.EXPORT_FAILED.id,
        level="error",
        stage=stage,
        probe="example",
        summary=f"cannot be exported: {root_cause(error)}",
    )
    inputs = tuple(str(tensors.info(t)) for t in tensors.tensors_in((sample.args, sample.kwargs)))
    fields = {"node": f"{sample.name}/export", "op": sample.op, "sample": sample.name}
    return messages.failed([finding], "node", inputs=inputs, **fields)
