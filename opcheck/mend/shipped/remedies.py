"""The remedies for a shipped file. Each is for all its failures at once, so for the first alone."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from opcheck.judge import limits
from opcheck.judge.case import Judged
from opcheck.locate.failure import Failure
from opcheck.locate.file.bench import Bench, Tried
from opcheck.locate.file.comparison import FileComparison
from opcheck.locate.file.diagnosis import Diagnosis, diagnose, layers_of, ranked
from opcheck.locate.file.locator import NOISE
from opcheck.locate.file.ranking import Layer
from opcheck.locate.file.walk import Walk
from opcheck.locate.locator import gravest_first
from opcheck.mend import changes
from opcheck.mend.build import Build, Refusal
from opcheck.mend.shipped import graft, precision
from opcheck.mend.shipped.budget import MEANS, Budget, Requantizing, cheap_cures_in
from opcheck.mend.shipped.donor import Donor, find_donor
from opcheck.mend.trial import Trial
from opcheck.onnx_graph.editing import Edit
from opcheck.onnx_graph.file import Node, OnnxFile
from opcheck.results import rules
from opcheck.results.mending import Change

_PUT_BACK = "replaced by the reference's nodes"
_WIDENED = "kept in float32"
_MIXED = "computed in float32, from weights that stay in 8 bits"
_BARRED = "put a one-input Max between the nodes, which the runtime does not fuse across"
_NEGLIGIBLE_BYTES = 1e6
_MOST_TOLD_APART = 4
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


def other_scales(failure: Failure, trial: Trial) -> Iterator[Build | Refusal]:
    """For a dynamically quantized file or a QDQ file that is too noisy on the user's inputs."""
    if failure is not trial.failures[0] or not (bench := _bench_for(trial)):
        return
    if not bench.explains_the_noise:
        return
    trial.tools.once(MEANS, list[Trial]).append(trial)
    budget = Budget(bench, trial.tools)
    search = Requantizing(budget, trial.tools)
    for recipe in budget.proposals(search.search, search.room):
        if isinstance(recipe, Refusal):
            yield recipe
            continue
        cheap = (
            Change(op=changes.WHOLE_MODEL, done=f"Quantized again, with {done}", snippet=argument)
            for done, argument in cheap_cures_in(recipe)
        )
        edit, made = bench.requantizer.edit(recipe), [*trial.changes, *cheap]
        edit.save(path := trial.tools.new_path())
        mixed = bench.requantizer.in_floats(recipe) - recipe.wide
        for done, units in ((_MIXED, mixed), (_WIDENED, recipe.wide)):
            nodes = [unit.node for unit in bench.units if unit in units]
            groups = [nodes] if nodes[_MOST_TOLD_APART:] else [[node] for node in nodes]
            made += (_change(trial, done, group, is_one_place=not group[1:]) for group in groups)
        point = budget.point(recipe)
        yield replace(trial.build, file=path, changes=tuple(made), means=point.label, point=point)


def _bench_for(trial: Trial) -> Bench | None:
    """On the part of the inputs that may be searched, if noise is all that is wrong. Only once."""
    if not (trial.shipped and trial.shipped.sides.options.has_inputs):
        return None
    if trial.tools.once(MEANS, list[Trial]):
        return None
    if not all(failure.difference.rule in NOISE for failure in trial.failures):
        return None
    return Bench(trial.shipped.examination.comparison, trial.shipped.parts.split())


def grafts(failure: Failure, trial: Trial) -> Iterator[Build | Refusal]:
    if not trial.shipped or failure is not trial.failures[0]:
        return
    if failure.finding.stage == "runtime" and trial.build.grafted.keys() & failure.finding.suspects:
        return  # They are the reference's nodes already.
    sides, examination = trial.shipped.sides, trial.shipped.examination
    was_searched = trial.tools.once(MEANS, list[Trial]) and examination.comparison.agreement.decides
    if was_searched and failure.difference.rule in NOISE:
        return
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

    def for_case(self, judged: Judged) -> Iterator[Build | Refusal]:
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
                yield from self._widened(walk, layers)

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

    def _widened(self, walk: Walk, worst_first: Sequence[Layer]) -> Iterator[Build | Refusal]:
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

        def built(layers: Sequence[Layer]) -> Build:
            return _edited(self._trial, edit(layers), _WIDENED, list(map(nodes_of, layers)))

        ordered = precision.by_worth(worst_first)
        saved = self._donor.reference.file.size - self._file.size
        room = int(limits.MOST_SAVINGS_LOST * max(0, saved))
        if comparison.agreement.decides:
            if not (bench := _bench_for(self._trial)):
                return
            self._tools.once(MEANS, list[Trial]).append(self._trial)
            budget = Budget(bench, self._tools)

            def tried(count: int) -> Tried:
                label = f"with float32 in {count} of the layers" if count else "as it is"
                return budget.tried(count, lambda: edit(ordered[:count]) if count else None, label)

            most = precision.most_affordable(ordered)
            tried(0)
            for count in budget.proposals(lambda: budget.fewest(most, tried) or None, room):
                if isinstance(count, Refusal):
                    yield count
                else:
                    yield replace(built(ordered[:count]), point=budget.point(count))
            return
        build = built(precision.fewest_layers(ordered, judge, comparison.limits.warning))
        assert build.file
        spent = OnnxFile(build.file).size - self._file.size
        if spent > max(room, _NEGLIGIBLE_BYTES) and comparison.options.min_snr_db is None:
            yield Refusal(
                _WIDENED,
                f"it would give up {spent / 1e6:,.1f} of the {saved / 1e6:,.1f} MB that the file"
                " saves. Give real inputs, so that it is judged by its answers",
            )
        else:
            yield build


def _edited(trial: Trial, edit: Edit, done: str, groups: Sequence[Sequence[Node]]) -> Build:
    """With a change for each group of nodes that the edit is for."""
    assert trial.shipped
    edit.save(path := trial.tools.new_path())
    made = [*trial.changes, *(_change(trial, done, group) for group in groups)]
    text = changes.sentence_case(done)
    old = {node.name for node in trial.shipped.file.nodes}
    new = {node.name: text for node in OnnxFile(path).nodes if node.name not in old}
    grafted = {**trial.build.grafted, **new}
    return Build(file=path, changes=tuple(made), means=done, grafted=grafted)


def _change(trial: Trial, done: str, group: Sequence[Node], is_one_place: bool = True) -> Change:
    homes = {name: result for result in trial.report.results for name in result.onnx_nodes}
    known = [homes[node.name] for node in group if node.name in homes and is_one_place]
    home = max(known[::-1], key=lambda result: result.verdict == "fail", default=None)
    return Change(
        op=str(home.op) if home else changes.WHOLE_MODEL,
        done=changes.sentence_case(done),
        nodes=tuple(node.name for node in group),
        module=home.module if home else "",
        location=home.location if home else None,
    )
