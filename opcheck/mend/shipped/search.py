"""Mending a file round by round, since faults hide behind each other."""

import itertools
import shutil
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from opcheck.checks.file import whole_file
from opcheck.checks.file.comparison import Comparison, Judged
from opcheck.checks.file.pipeline import Examination
from opcheck.checks.file.request import FileCheck
from opcheck.checks.file.sides import Sides
from opcheck.checks.record import RunRecord
from opcheck.config.options import Options
from opcheck.locate.file.diagnosis import Diagnosis, diagnose, layers_of, ranked
from opcheck.locate.file.ranking import Layer
from opcheck.locate.file.walk import Walk
from opcheck.mend import changes, timing
from opcheck.mend.shipped import graft, precision
from opcheck.mend.shipped.donor import Donor, find_donor
from opcheck.onnx_graph.editing import Edit
from opcheck.onnx_graph.file import Node, OnnxFile
from opcheck.report import Report
from opcheck.results import rules
from opcheck.results.mending import Attempt, Change, Mending
from opcheck.results.precision import PrecisionLoss
from opcheck.results.records import Result
from opcheck.support.progress import OnProgress

_MOST_ROUNDS = 8
_PUT_BACK = "replaced by the reference's nodes"
_WIDENED = "kept in float32"
_BARRED = "put a one-input Max between the nodes, which the runtime does not fuse across"
_UNDECLARED = "removed the declared types and shapes of the inner values"


@dataclass(frozen=True)
class _Checked:
    """A file with its full check."""

    file: OnnxFile
    examination: Examination
    record: RunRecord
    precision: PrecisionLoss | None

    @property
    def fails(self) -> list[Result]:
        return [result for result in self.record.results if result.verdict == "fail"]


@dataclass(frozen=True)
class _Proposal:
    """An edit, what it does in words, and the nodes that it is for."""

    edit: Edit
    done: str
    groups: Sequence[Sequence[Node]]


def mend_file(
    request: FileCheck, options: Options, destination: Path, progress: OnProgress
) -> Report:
    """Writes the best file that it reaches, and reports on that. Not for the user's process."""
    record = RunRecord(request.name, options, request.origin)
    with record.guard("mending the file"), Sides(request, options) as sides:
        return _Search(sides, progress).run(destination)
    return record.report()


class _Search:
    def __init__(self, sides: Sides, progress: OnProgress) -> None:
        self._sides, self._progress = sides, progress
        self._deadline = time.monotonic() + sides.options.fix_timeout
        self._numbers = itertools.count()
        self._donor: list[Donor | None] = []
        self._tried: dict[str, None] = {}
        self._changes: list[Change] = []
        self._mended: dict[str, str] = {}

    def run(self, destination: Path) -> Report:
        best = first = self._check(self._sides.file)
        for _ in range(_MOST_ROUNDS):
            if (
                not best.fails
                or self._is_late()
                or not (better := self._round(best, destination.name))
            ):
                break
            best = better
        _copy(best.file, destination)
        record = best.record
        record.results = list(map(self._marked, record.results))
        fails = [r for r in best.fails if r.scope == "node"] or best.fails
        unmended = tuple(
            Attempt(op=r.op or changes.WHOLE_MODEL, location=r.location, tried=tuple(self._tried))
            for r in fails
        )
        mending = Mending(
            changes=tuple(self._changes),
            unmended=unmended,
            timed_out=bool(fails) and self._is_late(),
            seconds_before=_seconds(first),
            seconds_after=_seconds(best),
            bytes_before=first.file.size,
            bytes_after=best.file.size,
        )
        return record.report(precision=best.precision, mending=mending)

    def _round(self, now: _Checked, name: str) -> _Checked | None:
        for proposal in self._proposals(now):
            self._tried[proposal.done] = None
            after = self._check(self._saved(proposal.edit, name))
            aimed_at = {node.name for group in proposal.groups for node in group}
            remains = any(aimed_at.intersection(result.onnx_nodes) for result in after.fails)
            if not after.fails or (aimed_at and not remains and _is_no_worse(after, now)):
                self._note(proposal, now, after)
                return after
            if self._is_late():
                break
        return None

    def _proposals(self, now: _Checked) -> Iterator[_Proposal]:
        examination = now.examination
        faulty = [each for each in examination.diagnoses if each.faults]
        failed = whole_file.failures(examination.judged)
        for diagnosis in faulty:
            if diagnosis.stage == "runtime-optimizer":
                yield from _barriers(now.file, diagnosis.faults[0].nodes)
        if failed and failed[0].failure:
            edit = Edit(now.file)
            edit.keeps_declarations = False
            yield _Proposal(edit, _UNDECLARED, ())
        if donor := self._find_donor(now):
            cases = [*failed[:1], *(each.judged for each in faulty)]
            for judged in {id(each): each for each in cases}.values():
                try:
                    yield from self._grafts(now, donor, judged)
                except graft.NoWayIn:
                    self._tried[
                        "the reference's nodes, which need an input that the file lacks"
                    ] = None

    def _against(self, donor: Donor, now: _Checked, judged: Judged) -> tuple[Comparison, Diagnosis]:
        """The file, lined up with the donor. If that is the reference, the check has done it."""
        sides, examination = self._sides, now.examination
        for diagnosis in examination.diagnoses if donor.reference is sides.reference else ():
            if diagnosis.judged is judged and diagnosis.stage == "file":
                return examination.comparison, diagnosis
        options = sides.options
        if not isinstance(sides.request.reference, Path):
            options = replace(options, input_map={}, output_map={})
        example = donor.case(examination.comparison.example)
        comparison = Comparison(donor.reference, sides.runner(now.file), example, options)
        own, plain = comparison.judge(donor.case(judged.case)), lambda: sides.plain(now.file)
        return comparison, diagnose(
            comparison, own, "file", plain, self._progress, ranks="for blame"
        )

    def _grafts(self, now: _Checked, donor: Donor, judged: Judged) -> Iterator[_Proposal]:
        comparison, diagnosis = self._against(donor, now, judged)
        walk, file = diagnosis.walk, donor.reference.file
        faults = [f for f in diagnosis.faults if f.finding.rule_id != rules.COSTLY_LAYER.id]
        nodes, way_in = [node for fault in faults for node in fault.nodes], walk
        if judged.failure and not graft.targets_after(walk, nodes):
            # Nothing is lined up behind a rejected node, but it may be on the example.
            way_in = self._against(donor, now, now.examination.judged[0])[1].walk
        if targets := graft.targets_after(way_in, nodes):
            overflow = all(fault.finding.rule_id == rules.HALF_OVERFLOW.id for fault in faults)
            groups = [fault.nodes for fault in faults]
            yield _Proposal(
                graft.grafted(way_in, file, targets), _WIDENED if overflow else _PUT_BACK, groups
            )
        if judged.level != "none" and judged.ratios:
            lined_up = (
                comparison,
                diagnosis.judged,
                walk,
                layers_of(comparison, diagnosis.stretches),
            )
            if layers := ranked(*lined_up, precision.clarity, self._progress):
                yield self._widened(now, walk, layers, file)

    def _widened(
        self, now: _Checked, walk: Walk, worst_first: Sequence[Layer], donor: OnnxFile
    ) -> _Proposal:
        comparison = now.examination.comparison
        cases = [each.case for each in now.examination.judged if each.case.probe != "edge"]

        def nodes_of(layer: Layer) -> list[Node]:
            return list(dict.fromkeys(node for each in layer.stretches for node in each.nodes))

        def edit(layers: Sequence[Layer]) -> Edit:
            values = [stretch.value for layer in layers for stretch in layer.stretches]
            ends = [walk.file.producers[value] for value in values]
            return graft.grafted(walk, donor, graft.targets_after(walk, ends))

        def judge(layers: Sequence[Layer]) -> list[Judged]:
            self._progress(f"Trying {len(layers)} layers in float32", 0, None)
            if self._is_late():
                return []
            file = self._saved(edit(layers), "trial.onnx")
            found = [comparison.judge(case, runner=self._sides.runner(file)) for case in cases]
            shutil.rmtree(file.path.parent, ignore_errors=True)
            return found

        chosen = precision.fewest_layers(worst_first, judge, comparison.limits.warning)
        return _Proposal(edit(chosen), _WIDENED, [nodes_of(layer) for layer in chosen])

    def _find_donor(self, now: _Checked) -> Donor | None:
        if not self._donor:
            self._progress("Exporting the reference", 0, None)
            comparison = now.examination.comparison
            cases = [each.case for each in now.examination.judged]
            self._donor.append(find_donor(self._sides, comparison, cases))
            if self._donor == [None]:
                self._tried["a right export of the reference at the file's opset, which failed"] = (
                    None
                )
        return self._donor[0]

    def _check(self, file: OnnxFile) -> _Checked:
        request = self._sides.request
        record = RunRecord(request.name, self._sides.options, request.origin)
        examination = Examination(self._sides, file, record, self._progress, "for blame")
        return _Checked(file, examination, record, examination.run())

    def _saved(self, edit: Edit, name: str) -> OnnxFile:
        folder = self._sides.worker.folder / f"mended_{next(self._numbers)}"
        folder.mkdir()
        edit.save(folder / name)
        return OnnxFile(folder / name)

    def _note(self, proposal: _Proposal, before: _Checked, after: _Checked) -> None:
        homes = {name: result for result in before.record.results for name in result.onnx_nodes}
        old = {node.name for node in before.file.nodes}
        self._mended |= {n.name: proposal.done for n in after.file.nodes if n.name not in old}
        added = len(after.file.nodes) - len(before.file.nodes)
        share, rest = divmod(added, len(proposal.groups) or 1)
        for number, group in enumerate(proposal.groups or [()]):
            known = [homes[node.name] for node in group if node.name in homes]
            home = max(known[::-1], key=lambda result: result.verdict == "fail", default=None)
            change = Change(
                op=str(home.op) if home else changes.WHOLE_MODEL,
                done=changes.sentence_case(proposal.done),
                nodes=tuple(node.name for node in group),
                module=home.module if home else "",
                location=home.location if home else None,
                added_nodes=share + (number < rest),
            )
            self._changes.append(change)

    def _marked(self, result: Result) -> Result:
        done = next((self._mended[name] for name in result.onnx_nodes if name in self._mended), "")
        return changes.as_mended(result, changes.sentence_case(done)) if done else result

    def _is_late(self) -> bool:
        return time.monotonic() > self._deadline


def _barriers(file: OnnxFile, nodes: Sequence[Node]) -> Iterator[_Proposal]:
    read = {name for node in nodes for name in node.inputs}
    for name in (name for node in nodes for name in node.outputs if name in read):
        edit = Edit(file)
        label = f"{graft.MARK}_Max_{name}"
        edit.add("Max", [edit.disown(name)], [name], label)
        yield _Proposal(edit, _BARRED, [nodes])


def _seconds(checked: _Checked) -> float | None:
    comparison = checked.examination.comparison
    if checked.examination.judged[0].failure:
        return None
    feeds = comparison.pairing.feeds(comparison.example.inputs)
    return timing.seconds_of(
        lambda: bool(comparison.runner.run_path(checked.file.path, feeds, "default"))
    )


def _is_no_worse(after: _Checked, before: _Checked) -> bool:
    ran = [each.examination.judged[0].failure is None for each in (before, after)]
    return ran[1] or not ran[0]


def _copy(file: OnnxFile, destination: Path) -> None:
    """External data goes under the destination's name, so that it clashes with no other file."""
    if file.has_external_data:
        Edit(file).save(destination)
    else:
        shutil.copyfile(file.path, destination)
