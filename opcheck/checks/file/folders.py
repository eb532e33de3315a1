"""A model in several files, or with more inputs than its call names: one check for each file."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from msgspec import structs
from torch import Tensor

from opcheck.checks.file.pipeline import Reproduce, check_file
from opcheck.checks.file.request import FileCheck
from opcheck.checks.file.sides import Sides
from opcheck.checks.record import RunRecord
from opcheck.config.options import Options
from opcheck.fx import tensors
from opcheck.inputs.generation import feeds_of
from opcheck.models.hub import layouts
from opcheck.models.hub.as_file import BRANCH, ENCODED, FilePart, Role, has_encoder, prompt_of
from opcheck.onnx_graph.file import OnnxFile, declared_dtype, name_of
from opcheck.report import Report, joined, with_caveat
from opcheck.results.records import Run
from opcheck.support.errors import InputError
from opcheck.support.progress import OnProgress


def check_files(
    request: FileCheck, options: Options, progress: OnProgress, reproduce: Reproduce | None = None
) -> Report:
    """A run for each file, and two for a merged decoder. Those that have steps come first."""
    record = RunRecord(request.name, options, request.origin)
    requests, caveats = list[FileCheck](), list[str]()
    with record.guard("reading the files"):
        paths, caveats = layouts.files_at(request.path)
        requests = requests_for(request, paths)
    if not requests:
        return record.report(file=str(request.path))
    reports: list[Report] = []
    for at, each in enumerate(requests):
        before = _before(requests, at)
        wrong = [requests[n].path.name for n in before if reports[n].status == 1]
        if before and not any(reports[n].status for n in before):
            with record.guard("running the files before it"):
                each = replace(each, own=_given_by([requests[n] for n in before], options))
        report = check_file(each, options, progress, reproduce)
        reports.append(Report((_as_a_part(report.runs[0], each, wrong),), report.attachments))
    reports.sort(key=lambda report: _rank(report.runs[0]))
    for caveat in (*caveats, *(f"The files were not chained: {e}" for e in record.errors)):
        reports[0] = with_caveat(reports[0], caveat)
    return joined(reports)


def one_file(request: FileCheck) -> FileCheck:
    """For ``fix``, which writes one file and must prove all of it."""
    first, *more = requests_for(request, [request.path])
    if more:
        raise InputError(
            f"{request.path.name} is a merged decoder, which fix cannot mend. Mend the two files"
            " that it was merged from, and merge them again."
        )
    return first


def requests_for(request: FileCheck, paths: Sequence[Path]) -> list[FileCheck]:
    model = request.reference
    if not layouts.is_of_transformers(model):
        if paths[1:] and request.path.is_dir():
            raise InputError(
                f"{request.path} holds a model in {len(paths)} files. Only a transformers model can"
                " stand for them all. Name one file, and the module that it was made from."
            )
        is_own = request.is_against_itself
        return [replace(request, path=paths[-1], reference=paths[-1] if is_own else model)]
    prompt, requests = prompt_of(model, request.args, request.kwargs), []
    for path in paths:
        file = OnnxFile(path)
        parts = layouts.parts_in(model, file, prompt, not paths[1:])
        if request.pretrained and parts and parts[0].decodes and not has_encoder(model):
            parts = [part if part.can_pad else _unpadded(part) for part in parts]
        name = path.stem if paths[1:] else request.name
        requests += [
            replace(
                request, path=path, part=part, name=name + " (first call)" * (part is not parts[-1])
            )
            for part in parts
        ] or [replace(request, path=path, name=name)]
    return requests


def _as_a_part(run: Run, request: FileCheck, wrong_before: Sequence[str]) -> Run:
    if (part := request.part) and BRANCH in part.inputs:
        # The nodes of the other branch have a run of their own.
        other = "/then_branch/" if part.kind == "first" else "/else_branch/"
        kept = (r for r in run.results if r.verdict != "bypass" or other not in str(r.node))
        run = structs.replace(run, results=tuple(kept))
    if wrong_before and run.steps:
        caveat = f"The first call is wrong in {wrong_before[0]}, so this got the model's state."
        steps = structs.replace(run.steps, first_wrong=0)
        return structs.replace(run, steps=steps, caveats=(*run.caveats, caveat))
    return run


def _unpadded(part: FilePart) -> FilePart:
    """The example is opcheck's own, so it must not ask for what the file never offered."""
    rows = part.prompt["attention_mask"].all(1) if "attention_mask" in part.prompt else None
    if rows is None or rows.all():
        return part
    whole = rows.nonzero()[0].expand(
        len(rows) if isinstance(part.shapes["input_ids"][0], int) else 1
    )
    return replace(part, prompt={name: each[whole] for name, each in part.prompt.items()})


def _before(requests: Sequence[FileCheck], at: int) -> list[int]:
    """The encoder and the first call that this one follows."""
    kinds = [each.part.kind if each.part else "" for each in requests]
    wanted = {"first": ["encoder"], "later": ["encoder", "first"]}.get(kinds[at], [])
    latest = {kind: n for n, kind in enumerate(kinds[:at])}
    return [latest[kind] for kind in wanted if kind in latest]


def _given_by(requests: Sequence[FileCheck], options: Options) -> dict[Role, Tensor]:
    """What these files give for the example, each fed by those before it."""
    own: dict[Role, Tensor] = {}
    with Sides(requests[0], options) as sides:
        for part in filter(None, (each.part for each in requests)):
            file, given = part.file, feeds_of(part, part.prompt)
            given |= {name: own[role] for name, role in part.inputs.items() if role in own}
            feeds = {
                name_of(each): tensors.to_array(given[name_of(each)]).astype(declared_dtype(each))
                for each in file.inputs
            }
            arrays = map(
                tensors.from_array, sides.runner(file).run_path(file.path, feeds, "default")
            )
            outputs = dict(zip(file.output_names, arrays, strict=True))
            roles = part.outputs if part.decodes else {file.output_names[0]: ENCODED}
            own |= {role: outputs[name] for name, role in roles.items()}
    return own


def _rank(run: Run) -> tuple[bool, bool]:
    return run.steps is None, run.steps is None or run.steps.first_wrong is None
