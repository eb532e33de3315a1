"""The remedies for a shipped file. Each is for all its failures at once, so for the first alone."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from opcheck.judge.case import Judged
from opcheck.locate.failure import Failure
from opcheck.locate.file.comparison import FileComparison
from opcheck.locate.file.diagnosis import Diagnosis, diagnose, layers_of, ranked
from opcheck.locate.file.ranking import Layer
from opcheck.locate.file.walk import Walk
from opcheck.locate.locator import gravest_first
from opcheck.mend import changes
from opcheck.mend.build import Build, Refusal
from opcheck.mend.shipped import graft, precision
from opcheck.mend.shipped.donor import Donor, find_donor
from opcheck.mend.trial import Trial
from opcheck.onnx_graph.editing import Edit
from opcheck.onnx_graph.file import Node, OnnxFile
from opcheck.results import rules
from opcheck.results.mending import Change

_PUT_BACK = "replaced by the reference's nodes"
_WIDENED = "kept in float32"
_BARRED = "put a one-input Max between the nodes, which the runtime does not fuse across"
_UNDECLARED = "removed the declared types and shapes of the inner values"


def barriers(failure: Failure, trial: Trial) -> Iterator[Build]:
    if not trial.shipped or failure is not trial.failures[0]:
        return
    for diagnosis in trial.shipped.examination.diagnoses:
        if diagnosis.faults and diagnosis.stage == "runtime-optimizer":
            nodes = diagnosis.faults[0].nodes
            read = {name for node in nodes for name in node.inputs}
            for name in (name for node in nodes for name in node.outputs if name in read):
                edit, label = Edit(trial.shipped.file), f"{graft.MARK}_Max_{name}"
                edit.add("Max", [edit.disown(name)], [name], label)
                yield _edited(trial, edit, _BARRED, [nodes])


def fewer_declarations(failure: Failure, trial: Trial) -> Iterator[Build]:
    if not trial.shipped or failure is not trial.failures[0]:
        return
    if any(each.failure for each in trial.shipped.examination.judged):
        edit = Edit(trial.shipped.file)
        edit.keeps_declarations = False
        yield _edited(trial, edit, _UNDECLARED, [()])


def grafts(failure: Failure, trial: Trial) -> Iterator[Build | Refusal]:
    if not trial.shipped or failure is not trial.failures[0]:
        return
    if failure.finding.stage == "runtime" and trial.build.grafted.keys() & failure.finding.suspects:
        return  # They are the reference's nodes already.
    sides, examination = trial.shipped.sides, trial.shipped.examination
    trial.tools.step("Exporting the reference")
    cases = [each.case for each in examination.judged]
    donor = trial.tools.once(Donor, lambda: find_donor(sides, examination.comparison, cases))
    if donor is None:
        yield Refusal(_PUT_BACK, "the reference has no right export at the file's opset")
        return
    faulty = [each.judged for each in examination.diagnoses if each.faults]
    failed = [*gravest_first(examination.judged)[:1], *faulty]
    for judged in {id(each): each for each in failed}.values():
        try:
            yield from _Grafts(trial, donor).for_case(judged)
        except graft.NoWayIn:
            yield Refusal(_PUT_BACK, "they need an input that the file lacks")


class _Grafts:
    def __init__(self, trial: Trial, donor: Donor) -> None:
        assert trial.shipped
        self._trial, self._donor, self._tools = trial, donor, trial.tools
        self._sides, self._file = trial.shipped.sides, trial.shipped.file
        self._examination = trial.shipped.examination

    def for_case(self, judged: Judged) -> Iterator[Build]:
        comparison, diagnosis = self._lined_up(judged)
        walk = way_in = diagnosis.walk
        faults = [f for f in diagnosis.faults if f.finding.rule_id != rules.COSTLY_LAYER.id]
        nodes = [node for fault in faults for node in fault.nodes]
        if judged.failure and not graft.targets_after(walk, nodes):
            # Nothing is lined up behind a rejected node, but it may be on the example.
            way_in = self._lined_up(self._examination.judged[0])[1].walk
        if targets := graft.targets_after(way_in, nodes):
            overflow = all(fault.finding.rule_id == rules.HALF_OVERFLOW.id for fault in faults)
            edit = graft.grafted(way_in, self._donor.reference.file, targets)
            done = _WIDENED if overflow else _PUT_BACK
            yield _edited(self._trial, edit, done, [fault.nodes for fault in faults])
        if judged.level != "none" and judged.ratios:
            lined_up = diagnosis.judged, walk, layers_of(comparison, diagnosis.stretches)
            if layers := ranked(comparison, *lined_up, precision.worst_grade, self._tools.progress):
                yield self._widened(walk, layers)

    def _lined_up(self, judged: Judged) -> tuple[FileComparison, Diagnosis]:
        """The file, with the donor. If that is the reference, the check has done it."""
        sides, examination, donor = self._sides, self._examination, self._donor
        for diagnosis in examination.diagnoses if donor.reference is sides.reference else ():
            if diagnosis.judged is judged and diagnosis.stage == "file":
                return examination.comparison, diagnosis
        options = sides.options
        if not isinstance(sides.request.reference, Path):
            options = replace(options, input_map={}, output_map={})
        example = donor.case(examination.comparison.example)
        comparison = FileComparison(donor.reference, sides.runner(self._file), example, options)
        own, plain = (
            comparison.judge(donor.case(judged.case), comparison.model()),
            lambda: sides.plain(self._file),
        )
        return comparison, diagnose(
            comparison, own, "file", plain, self._tools.progress, ranks="for blame"
        )

    def _widened(self, walk: Walk, worst_first: Sequence[Layer]) -> Build:
        comparison = self._examination.comparison
        cases = [each.case for each in self._examination.judged if each.case.level == "error"]

        def nodes_of(layer: Layer) -> list[Node]:
            return list(dict.fromkeys(node for each in layer.stretches for node in each.nodes))

        def edit(layers: Sequence[Layer]) -> Edit:
            values = [stretch.value for layer in layers for stretch in layer.stretches]
            ends = [walk.file.producers[value] for value in values]
            return graft.grafted(walk, self._donor.reference.file, graft.targets_after(walk, ends))

        def judge(layers: Sequence[Layer]) -> list[Judged]:
            self._tools.step(f"Trying {len(layers)} layers in float32")
            edit(layers).save(path := self._tools.new_path())
            runner = self._sides.runner(OnnxFile(path))
            found = [comparison.judge(case, comparison.model(runner=runner)) for case in cases]
            self._tools.discard(path)
            return found

        chosen = precision.fewest_layers(worst_first, judge, comparison.limits.warning)
        return _edited(self._trial, edit(chosen), _WIDENED, [nodes_of(each) for each in chosen])


def _edited(trial: Trial, edit: Edit, done: str, groups: Sequence[Sequence[Node]]) -> Build:
    """With a change for each group of nodes that the edit is for."""
    assert trial.shipped
    edit.save(path := trial.tools.new_path())
    homes = {name: result for result in trial.report.results for name in result.onnx_nodes}
    made, text = list(trial.changes), changes.sentence_case(done)
    for group in groups:
        known = [homes[node.name] for node in group if node.name in homes]
        home = max(known[::-1], key=lambda result: result.verdict == "fail", default=None)
        change = Change(
            op=str(home.op) if home else changes.WHOLE_MODEL,
            done=text,
            nodes=tuple(node.name for node in group),
            module=home.module if home else "",
            location=home.location if home else None,
        )
        made.append(change)
    old = {node.name for node in trial.shipped.file.nodes}
    new = {node.name: text for node in OnnxFile(path).nodes if node.name not in old}
    grafted = {**trial.build.grafted, **new}
    return Build(file=path, changes=tuple(made), means=done, grafted=grafted)
