"""One reproduction for each distinct failure: the first candidate that really shows it."""

import contextlib
import itertools
import time
from collections.abc import Iterable, Iterator

import torch
from msgspec.structs import replace

from opcheck.checks.pipeline import Checked
from opcheck.checks.record import RunRecord
from opcheck.config.options import Tolerance
from opcheck.exporter.lowering import Lowered
from opcheck.fx import tensors
from opcheck.fx.program import Program
from opcheck.inputs.symbols import symbols_in
from opcheck.judge.case import Case
from opcheck.judge.model import relative_allowance
from opcheck.judge.node import NodeCase
from opcheck.judge.outcome import Differs
from opcheck.locate.failure import Failure
from opcheck.repro import model_scripts, node_scripts, replay
from opcheck.repro import script as scripts
from opcheck.repro.inline_source import NotStandalone
from opcheck.repro.kept import FROZEN, PRIVATE, Reproduction, attach, keep
from opcheck.repro.model_scripts import Candidate
from opcheck.repro.script import Script
from opcheck.results import messages, rules
from opcheck.runtimes.protocol import Optimization
from opcheck.runtimes.worker.client import Worker
from opcheck.support import debug
from opcheck.support.errors import causes

_SECONDS_IN_ALL = 90.0
_SECONDS_TO_SHRINK = 10.0


def add_reproductions(checked: Checked, worker: Worker, record: RunRecord) -> None:
    """Errors come first, in case the time runs out."""
    if not record.options.reproductions or not record.runtime.reproduction_code:
        return
    writer = _Writer(checked, worker, record)
    written: dict[tuple[object, ...], Reproduction] = {}
    for failure in sorted(
        filter(_needs_its_own, checked.failures),
        key=lambda each: (messages.gravity(each.finding), each.op is None, not each.made_up),
    ):
        if failure.key not in written:
            written[failure.key] = writer.reproduce(failure)
    attach(written, record)


def _needs_its_own(failure: Failure) -> bool:
    is_about_an_op = failure.difference.rule in (rules.UNTRANSLATABLE, rules.EXPORT_FAILED)
    is_users = failure.finding.rule_id == rules.TRAINING_MODE.id
    return bool(failure.case or is_about_an_op) and not (
        failure.finding.explained_by_nodes or is_users
    )


class _Writer:
    def __init__(self, checked: Checked, worker: Worker, record: RunRecord) -> None:
        self._checked = checked
        self._worker = worker
        self._record = record
        self._exporter = checked.subject.exporter
        self._deadline = time.monotonic() + _SECONDS_IN_ALL

    def reproduce(self, failure: Failure) -> Reproduction:
        """Failing to reproduce a failure must not lose it."""
        torch.default_generator.manual_seed(self._record.options.seed % 2**63)
        try:
            if isinstance(failure.case, NodeCase):
                return self._node(failure, failure.case)
            if isinstance(failure.case, Case):
                return self._model(failure, failure.case)
            return self._untranslatable(failure) if failure.suspects else self._export(failure)
        except NotStandalone as error:
            cause = str(error)
        except Exception as error:
            debug.note_error("while writing a reproduction", error)
            cause = f"writing it raised {type(causes(error)[-1]).__name__}"
        return Reproduction(note=f"No reproduction was written: {cause}.")

    def _export(self, failure: Failure) -> Reproduction:
        candidates = model_scripts.from_module(self._checked.subject, None)
        return self._first_that_shows("the export", failure, candidates, "default", (0, 0))

    def _untranslatable(self, failure: Failure) -> Reproduction:
        nodes, axes, call = self._checked.nodes, self._checked.axes, failure.suspects[0].call
        if nodes is None or axes is None:
            raise NotStandalone("the model was checked in parts")
        values, doubled = (
            nodes.materializer.draw(call, sizes, 0)
            for sizes in (axes.example, axes.example.doubled())
        )
        found = itertools.chain(
            node_scripts.static(call, values, self._exporter),
            node_scripts.dynamic(call, values, doubled, self._exporter),
        )
        return self._first_that_shows(call.op, failure, ((s, False) for s in found), "none", (0, 0))

    def _node(self, failure: Failure, full: NodeCase) -> Reproduction:
        nodes, axes, difference = self._checked.nodes, self._checked.axes, failure.difference
        if nodes is None or axes is None:
            raise NotStandalone("the model was checked in parts")
        made_up = failure.made_up
        if not made_up and (other := node_scripts.made_up(nodes, axes.example, full, difference)):
            (full, difference), made_up = other, True
        case = full
        if difference.rule not in (rules.TIMEOUT, rules.CRASH) and not case.call.is_control_flow:
            deadline = min(self._deadline, time.monotonic() + _SECONDS_TO_SHRINK)
            case, difference = node_scripts.shrunk(nodes.runner, case, difference, deadline)
        private = not made_up and bool(tensors.tensors_in(case.values))
        finding = replace(failure.finding, mismatch=difference.mismatch, detail=difference.detail)
        smaller = Failure(finding, difference, op=failure.op)

        def candidates() -> Iterator[Script]:
            yield from node_scripts.static(case.call, case.values, self._exporter)
            if symbols_in(full.call.inputs):
                example = nodes.materializer.draw(full.call, axes.example, 0)
                yield from node_scripts.dynamic(full.call, full.values, example, self._exporter)

        op, tolerance = str(failure.op), _node_tolerance(case, difference)
        with contextlib.suppress(NotStandalone):
            if difference.rule is not rules.TIMEOUT:
                found = ((script, private) for script in candidates())
                return self._first_that_shows(op, smaller, found, "none", tolerance)
        lowered = nodes.runner.lowered(case.call)
        assert isinstance(lowered, Lowered)
        script = scripts.from_onnx(lowered.runnable, case.values, case.call.select(case.output))
        return keep(
            self._record, op, finding, script, "none", tolerance, [FROZEN, *[PRIVATE] * private]
        )

    def _model(self, failure: Failure, case: Case) -> Reproduction:
        subject, route, stage = self._checked.subject, self._checked.route, failure.finding.stage
        assert route is not None
        example = tensors.leaves(subject.arguments)
        pairs = list(zip(example, case.inputs, strict=True))
        is_resized = any(getattr(a, "shape", a) != getattr(b, "shape", b) for a, b in pairs)
        program, suspects = route.program, list(failure.suspects)
        if stage == "decomposition":
            program = Program(route.capture())
            suspects = model_scripts.on_the_same_lines(program, suspects)
        pieces = model_scripts.from_graph(
            program, suspects, case.inputs, example if is_resized else None, self._exporter
        )
        whole = model_scripts.from_module(
            subject, None if all(a is b for a, b in pairs) else case.inputs
        )
        candidates = itertools.chain(() if stage == "capture" else pieces, whole)
        level: Optimization = "default" if stage == "runtime-optimizer" else "none"
        title = ", ".join(dict.fromkeys(site.call.op for site in failure.suspects)) or "the model"
        tolerance = _model_tolerance(program, failure.difference)
        return self._first_that_shows(title, failure, candidates, level, tolerance)

    def _first_that_shows(
        self,
        title: str,
        failure: Failure,
        candidates: Iterable[Candidate],
        level: Optimization,
        tolerance: Tolerance,
    ) -> Reproduction:
        timeout = self._record.options.timeout
        for script, private in candidates:
            if time.monotonic() > self._deadline:
                raise NotStandalone("the time for reproductions ran out")
            outcome = replay.outcome_of(script, self._worker, level, tolerance, timeout)
            if replay.shows(failure.difference, outcome):
                notes = [PRIVATE] * private
                return keep(self._record, title, failure.finding, script, level, tolerance, notes)
        raise NotStandalone("no stand-alone script showed the same failure")


def _model_tolerance(program: Program, difference: Differs) -> Tolerance:
    """Wide enough for a piece's rounding, and narrow enough for a fault in tiny values."""
    dtypes = {dtype for site in program.live for dtype in site.call.dtypes}
    relative = max([1e-3, *(8 * relative_allowance(d) for d in dtypes if d in tensors.HALVES)])
    error = float(difference.mismatch.max_error) if difference.mismatch else 1.0
    return relative, float(f"{min(relative, error / 10):.2g}")


def _node_tolerance(case: NodeCase, difference: Differs) -> Tolerance:
    """One that draws the line at the worst element where the judge drew it."""
    floats = [dtype.to_real() for dtype in case.call.dtypes if dtype.to_real().is_floating_point]
    eps = max((torch.finfo(dtype).eps for dtype in floats), default=0.0)
    rtol = eps * (4 if eps > 1e-4 else 100)
    worst = difference.mismatch and difference.mismatch.worst
    if not worst or isinstance(worst.expected, str) or isinstance(worst.allowed, str):
        return rtol, rtol
    if worst.allowed == 0:
        return 0.0, 0.0
    rtol = min(rtol, worst.allowed / max(abs(worst.expected), 1e-300))
    return float(f"{rtol:.2g}"), float(f"{max(0, worst.allowed - rtol * abs(worst.expected)):.2g}")
