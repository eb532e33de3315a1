"""Mending one exporter's file by the other exporter, with the same inputs and outputs."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from msgspec import structs

from opcheck.api.launch import check_traced
from opcheck.api.targets import Target
from opcheck.config.options import Options
from opcheck.exporter.declared_dims import as_traced_export
from opcheck.exporter.steps import Exporter
from opcheck.mend import changes, interface
from opcheck.mend.search import Outcome
from opcheck.mend.timing import size_of
from opcheck.models.subject import Subject
from opcheck.report import Report
from opcheck.results import rules
from opcheck.results.mending import Attempt, Change, Mending

_DONE = "exported with dynamo=True, in place of TorchScript"
_SNIPPET = "torch.onnx.export(..., dynamo=True)"


def mended(
    target: Target, options: Options, file: Path, mend: Callable[[Target, Options, Path], Outcome]
) -> Outcome:
    """``mend`` does the work for an export with ``dynamo=True``."""
    settings, first = dict(target.export_kwargs), file.parent / "traced" / file.name
    first.parent.mkdir()
    before = check_traced(replace(target, export_kwargs={**settings, "f": first}), options)
    old = first if first.is_file() else None
    fails = [result for result in before.results if result.verdict == "fail"]
    size = size_of(old) if old else None
    if not fails:
        return _with(before, Mending(bytes_after=size)), old

    place, tried, means = fails[0].location, Mending(), _DONE
    if not isinstance(target.model, torch.jit.ScriptModule):
        opset = interface.opset_of(old) if old else settings.get("opset_version")
        settings |= {"dynamo": True, "opset_version": opset, "external_data": False}
        after, new = mend(replace(target, export_kwargs=settings), options, file)
        tried = after.runs[0].mending or tried
        if new and after.ok and not _misses_the_opset(after):
            if old:
                after, new = _with_the_same_interface(target, options, new, old)
                means = (
                    _DONE if new else f"{_DONE}, which is right, but has other inputs or outputs"
                )
            if new and after.ok:
                change = Change(
                    op=changes.WHOLE_MODEL,
                    done=changes.sentence_case(_DONE),
                    location=place,
                    snippet=_SNIPPET,
                )
                facts = {"bytes_before": size, "seconds_before": None, "bytes_after": size_of(new)}
                done = (change, *tried.changes)
                return _with(after, structs.replace(tried, changes=done, **facts)), new
    own = [each for each in tried.unmended if each.op == changes.WHOLE_MODEL]
    others = dict.fromkeys(text for each in own for text in each.tried)
    attempt = Attempt(op=changes.WHOLE_MODEL, location=place, tried=(means, *others))
    unmended = (attempt, *(each for each in tried.unmended if each not in own))
    return _with(
        before, Mending(unmended=unmended, timed_out=tried.timed_out, bytes_after=size)
    ), old


def traced_instead(target: Target, options: Options, file: Path, outcome: Outcome) -> Outcome:
    """TorchScript writes old opsets itself, and traces some models that cannot be captured."""
    report, old = outcome
    if report.ok or not isinstance(target.model, torch.nn.Module):
        return outcome
    findings = (finding for result in report.results for finding in result.findings)
    if old and _misses_the_opset(report):
        names, reason = interface.as_traced_export(old), "reaches the opset"
    elif any(cure.is_traced for finding in findings for cure in finding.cures):
        # The check offers that only if the trace keeps no value that a blocker's line read.
        names = interface.as_traced_export(old) if old else _declared_names(target)
        reason = "can follow this model"
    else:
        return outcome
    (new := file.parent / "traced" / file.name).parent.mkdir()
    settings = {name: target.export_kwargs.get(name) for name in ("kwargs", "opset_version")}
    settings |= {"f": new, "dynamo": False, **names}
    after = check_traced(replace(target, export_kwargs=settings), options)
    # Even a warning may mean that the tracer has baked a value in.
    is_clean = after.ok and all(result.verdict != "fail" for result in after.results)
    if not is_clean or (old and not interface.is_alike(new, old)):
        return outcome
    done = f"Exported with dynamo=False, which {reason}"
    change = Change(op=changes.WHOLE_MODEL, done=done, snippet=_SNIPPET.replace("True", "False"))
    before = size_of(old) if old else None
    return _with(
        after, Mending(changes=(change,), bytes_before=before, bytes_after=size_of(new))
    ), new


def _declared_names(target: Target) -> dict[str, Any]:
    settings = target.export_kwargs
    subject = Subject(target.model, target.args, Exporter(settings))
    assert subject.arguments is not None
    given = settings.get("input_names") or ()
    inputs = as_traced_export(target.model, subject.arguments, subject.declared_dims, given)
    return {**(inputs or {}), "output_names": settings.get("output_names")}


def _with_the_same_interface(target: Target, options: Options, new: Path, old: Path) -> Outcome:
    """That is another file, so it gets a check of its own."""
    final, settings = old.parent.with_name("conformed") / old.name, target.export_kwargs
    if not interface.conform(new, old, final, settings.get("dynamic_axes") or {}):
        return Report(()), None
    return check_traced(target.with_settings(f=final), options, is_written=True), final


def _misses_the_opset(report: Report) -> bool:
    findings = (finding for result in report.results for finding in result.findings)
    return any(finding.rule_id == rules.OPSET_NOT_REACHED.id for finding in findings)


def _with(report: Report, mending: Mending) -> Report:
    [run] = report.runs
    results = tuple(changes.marked(result, mending.changes) for result in run.results)
    return Report((structs.replace(run, results=results, mending=mending),), report.attachments)
