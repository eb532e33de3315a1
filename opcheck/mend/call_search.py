"""Finding a right translation for one call."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import onnx_ir as ir
import torch

from opcheck.checks.nodes.runner import NodeRunner
from opcheck.config.options import Options
from opcheck.exporter import compat, fragments, tracing
from opcheck.exporter.lowering import Lowered
from opcheck.exporter.steps import Exporter
from opcheck.fx import tensors
from opcheck.fx.call import Call
from opcheck.isolation.forking import isolated
from opcheck.judge.node import NodeCase, judge_node
from opcheck.judge.outcome import Differs, Outcome
from opcheck.mend import refutation, snippets
from opcheck.mend.means import TIERS
from opcheck.mend.means.proposal import FailingCall, Proposal
from opcheck.mend.plan import CallCure, Plan, PlannedExporter
from opcheck.mend.refutation import FailingNode
from opcheck.mend.speed import Speed, Stopwatch
from opcheck.mend.tools import OutOfTime, Tools
from opcheck.models.dynamo import OnnxLowering
from opcheck.runtimes.protocol import RuntimeFailure
from opcheck.runtimes.worker.client import Worker
from opcheck.support import debug
from opcheck.support.errors import root_cause

_STOCK = "given the exporter's own translation in place of yours"
_TORCHSCRIPT = "given the TorchScript exporter's translation"
_TORCHSCRIPT_TIER = 2
_DEPTH = 2
"""A stand-in's own wrong ops are mended in turn, and so are those of their stand-ins."""
_MOST_MENDED_INSIDE = 3
_MOST_REFUTATIONS = 3


@dataclass(frozen=True)
class CallRunners:
    """Runs single calls of one export, under other translations."""

    plain: Exporter
    tools: Tools
    worked: dict[str, str] = field(default_factory=dict)
    """By op: the last cure, which is tried first on the op's other calls."""

    def runner(self, cures: Sequence[CallCure] = (), *, edge: bool = False) -> NodeRunner:
        exporter = PlannedExporter(self.plain, Plan(cures=dict(enumerate(cures))))  # type: ignore[arg-type]
        probes = ("example", "materialized", "shapes", *["edge"] * edge)
        options = replace(self.tools.options, probes=probes)
        return _OnEach(OnnxLowering(exporter), self.tools.workers, options)


class _OnEach(NodeRunner):
    """A cure has to be right on every runtime."""

    def __init__(self, lowering: OnnxLowering, workers: Sequence[Worker], options: Options) -> None:
        super().__init__(lowering, workers[0], options)
        self._others = [NodeRunner(lowering, worker, options) for worker in workers[1:]]

    def attempt(self, case: NodeCase) -> Outcome:
        own = super().attempt(case)
        outcomes = itertools.chain([own], (other.attempt(case) for other in self._others))
        return next((each for each in outcomes if isinstance(each, Differs)), own)


@dataclass(eq=False)
class _Candidate:
    """One means, as far as it has been worked out."""

    done: str
    make: Callable[[], fragments.Translation] | None = None
    """Where it comes from no PyTorch function."""
    function: Callable[..., Any] | None = None
    decomposes: bool = False
    traced: tracing.Traced | None = None
    inner: dict[str, CallCure] = field(default_factory=dict)
    """For the calls of its own program."""


class CallSearch:
    """Goes through the means for one node. ``refused`` says afterwards why each one failed."""

    def __init__(self, node: FailingNode, runners: CallRunners, depth: int = _DEPTH) -> None:
        self._node = node
        self._call = node.site.call
        self._runners = runners
        self._depth = depth
        self._present = runners.runner()
        self._candidates: dict[str, _Candidate | None] = {}
        self._with_edges = False
        self._stopwatch = Stopwatch(node, runners.tools.options)
        self._speeds: dict[str, Speed] = {}
        self.refused: dict[str, str] = {}

    def run(self) -> CallCure | None:
        """A cure that fails on edge values is still better than none."""
        wants_edges = self._depth == _DEPTH and "edge" in self._runners.tools.options.probes
        for with_edges in [True] * wants_edges + [False] * (not self._node.only_on_edges):
            self._with_edges = with_edges
            if cure := self._first_fast_one():
                self._runners.worked[self._call.op], speed = cure.done, self._speed(cure)
                return replace(cure, slowdown=speed.slowdown, timed_on=speed.elements)
        return None

    def _first_fast_one(self) -> CallCure | None:
        best = None
        for tier, cure in self._cures():
            if cure and (not best or self._speed(cure).beats(self._speed(best))):
                best = cure
            # The last tier gives up precision, which speed is no reason for.
            if best and (tier == _TORCHSCRIPT_TIER or not self._speed(best).is_slow):
                break
        return best

    def _cures(self) -> Iterator[tuple[int, CallCure | None]]:
        for tier in range(-1, len(TIERS)):
            proposed = list(self._proposed(tier))
            usual = [c for c in proposed if c.done == self._runners.worked.get(self._call.op)]
            yield tier, self._best(usual) or self._best([c for c in proposed if c not in usual])
            if tier == _TORCHSCRIPT_TIER:
                yield tier, self._mended_inside()

    def _best(self, candidates: Sequence[_Candidate]) -> CallCure | None:
        """The rightest, then one that no other clearly outruns, then the smallest."""
        passing = {cure: each for each in candidates if (cure := self._cure(each))}

        def rank(cure: CallCure) -> tuple[int, int, int]:
            rivals = (self._speed(each) for each in passing if each is not cure)
            outrun = sum(speed.beats(self._speed(cure)) for speed in rivals)
            return self._edge_failures(cure), outrun, cure.added_nodes

        confirmed = (self._confirmed(passing[cure], cure) for cure in sorted(passing, key=rank))
        return next(filter(None, confirmed), None)

    def _speed(self, cure: CallCure) -> Speed:
        if cure.done not in self._speeds:
            self._speeds[cure.done] = self._stopwatch.time(self._runners.runner([cure]))
        return self._speeds[cure.done]

    def _edge_failures(self, cure: CallCure) -> int:
        runner = self._runners.runner([cure])
        edges = [each.case for each in self._node.evidence if each.is_edge and not self._with_edges]
        return sum(isinstance(runner.attempt(case), Differs) for case in edges)

    def _proposed(self, tier: int) -> Iterator[_Candidate]:
        call, plain = self._call, self._runners.plain
        if tier < 0:
            stock = fragments.translation_in(fragments.without_custom(plain.registry))
            offered = [_Candidate(_STOCK, lambda: stock)] * (call.target in plain.translations)
        else:
            proposals = self._proposals(call, self._node.example.values, TIERS[tier])
            offered = [_Candidate(**vars(each)) for each in proposals]
        if tier == _TORCHSCRIPT_TIER and call.op.startswith("aten."):
            how = call, self._node.example.values, plain.registry.opset_version
            offered.append(_Candidate(_TORCHSCRIPT, lambda: tracing.trace_with_torchscript(*how)))
        for candidate in offered:
            if known := self._candidates.setdefault(candidate.done, candidate):
                yield known

    def _proposals(self, call: Call, example: Sequence[Any], means: Any) -> list[Proposal]:
        failing = [each.case.values for each in self._node.evidence]
        fault = FailingCall(call, example, failing, functools.partial(self._run_exported, call))
        proposals = []
        for propose in means:
            with _failing_quietly(f"proposing for {call.op}"):
                for proposal in propose(fault):
                    proposals.append(proposal)
        return proposals

    def _run_exported(self, call: Call, values: Sequence[Any]) -> list[torch.Tensor] | None:
        if isinstance(lowered := self._present.lowered(call), Differs):
            return None
        with contextlib.suppress(RuntimeFailure):
            return [output.clone() for output in self._present.execute(lowered, values)]
        return None

    def _cases(self) -> list[NodeCase]:
        evidence = (each for each in self._node.evidence if self._with_edges or not each.is_edge)
        return [self._node.example, *(each.case for each in evidence)]

    def _cure(self, candidate: _Candidate) -> CallCure | None:
        """The candidate as a translation, if that is right on all that has failed so far."""
        call, runners = self._call, self._runners
        runners.tools.step(f"Mending {call.op}")
        with self._refusing_errors(candidate.done):
            if candidate.function and not self._is_right_in_pytorch(candidate.function):
                self.refused[candidate.done] = "it is not the same in PyTorch"
                return None
            translation = self._translation(candidate, call, self._node.example.values)
            cure = CallCure(self._described(candidate), {call.signature: translation})
            runner = runners.runner([cure])
            for case in self._cases():
                if isinstance(outcome := runner.attempt(case), Differs):
                    self.refused[candidate.done] = f"it {outcome.symptom}"
                    return None
            lowered, before = runner.lowered(call), self._present.lowered(call)
            if self._reaches_opset(lowered) or not self._reaches_opset(before):
                added = _node_count(lowered) - _node_count(before)
                return replace(cure, added_nodes=added, snippet=self._snippet(candidate))
            self.refused[candidate.done] = "it needs a later opset"
        return None

    def _is_right_in_pytorch(self, function: Callable[..., Any]) -> bool:
        def is_right(case: NodeCase) -> bool:
            inputs = [v.clone() if torch.is_tensor(v) else v for v in case.values]
            outputs = tracing.run_stand_in(self._call, function, inputs)
            outcome = judge_node(case, [tensors.as_real(torch.as_tensor(o)) for o in outputs])
            return not isinstance(outcome, Differs)

        # PyTorch can die on arguments that nobody chose.
        options = self._runners.tools.options
        limits = options.timeout, options.memory_limit_gb
        return isolated(lambda: all(map(is_right, self._cases())), *limits)

    def _translation(
        self, candidate: _Candidate, call: Call, values: Sequence[Any]
    ) -> fragments.Translation:
        if candidate.make:
            return candidate.make()
        assert candidate.function is not None
        if candidate.traced is None:
            # Should tracing raise, it would do so again.
            self._candidates[candidate.done] = None
            registry = self._runners.plain.registry
            if candidate.decomposes:
                registry = fragments.without_op(registry, call.target)
            candidate.traced = tracing.trace(call, candidate.function, values, registry)
            self._candidates[candidate.done] = candidate
        inner = self._runners.runner(list(candidate.inner.values()))
        return candidate.traced.fragment(inner.exporter.registry)

    def _confirmed(self, candidate: _Candidate, cure: CallCure) -> CallCure | None:
        """On fresh inputs. Those that refute it are evidence against the next candidate."""
        guards = candidate.traced.guards if candidate.traced else ()
        with self._refusing_errors(candidate.done):
            runner = self._runners.runner([cure], edge=self._with_edges)
            found = refutation.counterexample(self._node, runner, guards)
            if found is None:
                return cure
            self.refused[candidate.done] = "it is wrong on other values or sizes"
            if found.case.call.signature == self._call.signature:
                self._node.evidence.append(found)
            elif len(cure.translations) == 1:
                twin = {found.case.call.signature: self._for_twin(candidate, found.case)}
                both = replace(cure, translations={**cure.translations, **twin})
                return self._confirmed(candidate, both)
        return None

    def _for_twin(self, candidate: _Candidate, case: NodeCase) -> fragments.Translation:
        """Half precision hides faults, so the check runs the same means in float32 too."""
        twin = FailingNode(**{**vars(self._node), "example": case, "evidence": []})
        search = CallSearch(twin, self._runners, self._depth)
        search._call = case.call
        tiers = range(-1, len(TIERS))
        same = next(c for tier in tiers for c in search._proposed(tier) if c.done == candidate.done)
        return search._translation(same, case.call, case.values)

    def _mended_inside(self) -> CallCure | None:
        """Stand-ins that are right in PyTorch, but hold an op with a wrong translation."""
        traced = [each for each in self._candidates.values() if each and each.traced]
        traced.sort(key=lambda each: len(each.traced.program.sites))  # type: ignore[union-attr]
        cures = (self._with_inner_cures(each) for each in traced if self._may_help(each))
        return next(filter(None, itertools.islice(cures, _MOST_MENDED_INSIDE)), None)

    def _may_help(self, candidate: _Candidate) -> bool:
        assert candidate.traced and candidate.function
        if self._depth:
            with _failing_quietly(f"trying {self._call.op} {candidate.done}"):
                return self._is_right_in_pytorch(candidate.function)
        return False

    def _with_inner_cures(self, candidate: _Candidate) -> CallCure | None:
        assert candidate.traced is not None
        for _ in range(_MOST_REFUTATIONS):
            inputs = [tracing.as_inputs(self._call, case.values) for case in self._cases()]
            runner = self._runners.runner(list(candidate.inner.values()))
            pieces = {}
            with _failing_quietly(f"looking into {self._call.op} {candidate.done}"):
                found = refutation.failing_nodes(candidate.traced.program, runner, inputs)
                pieces = {piece.site.call.signature: piece for piece in found}
            if not pieces or self._call.signature in pieces:
                return None
            for signature, piece in pieces.items():
                if not (inner := CallSearch(piece, self._runners, self._depth - 1).run()):
                    return None
                candidate.inner[signature] = inner
            if not (cure := self._cure(candidate)):
                return None
            if confirmed := self._confirmed(candidate, cure):
                return confirmed
        return None

    def _described(self, candidate: _Candidate) -> str:
        inner = {
            f"{signature.partition('(')[0]} {cure.done}": None
            for signature, cure in candidate.inner.items()
        }
        return f"{candidate.done}, with {' and '.join(inner)}" if inner else candidate.done

    def _snippet(self, candidate: _Candidate) -> str:
        if candidate.done == _STOCK:
            return snippets.without_translation(self._call)
        if not candidate.traced or candidate.inner or not self._call.op.startswith("aten."):
            return ""
        traced = candidate.traced
        written = traced.program.exported if candidate.decomposes else traced.captured
        return snippets.stand_in(self._call, written)

    @contextlib.contextmanager
    def _refusing_errors(self, means: str) -> Iterator[None]:
        with _failing_quietly(f"trying {self._call.op} {means}"):
            try:
                yield
            except Exception as error:
                self.refused[means] = f"it raises {root_cause(error)}"
                raise

    def _reaches_opset(self, lowered: Any) -> bool:
        imports = lowered.declared.opset_import if isinstance(lowered, Lowered) else ()
        return all(each.version == self._runners.plain.opset for each in imports if not each.domain)


def _node_count(lowered: Any) -> int:
    if not isinstance(lowered, Lowered):
        return 0
    model = ir.from_proto(lowered.declared)
    with contextlib.suppress(Exception):  # It may not even be valid ONNX.
        model = compat.optimize(model)
    return sum(node.op_type != "Constant" for node in model.graph.all_nodes())


@contextlib.contextmanager
def _failing_quietly(doing: str) -> Iterator[None]:
    """A means that raises is one that does not apply."""
    try:
        yield
    except OutOfTime:
        raise
    except Exception as error:
        debug.note_error(f"while {doing}", error)
