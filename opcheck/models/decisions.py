"""What a run decides by the values of its inputs: branches, numbers for Python, and sizes."""

import contextlib
import sys
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from opcheck.fx import source, tensors
from opcheck.judge import limits
from opcheck.judge.case import Inputs
from opcheck.models import escapes
from opcheck.models.module_runs import Conditions, ModuleRunner, Rejected
from opcheck.models.pairing import Pairing
from opcheck.onnx_graph import op_kinds
from opcheck.onnx_graph.editing import Edit
from opcheck.onnx_graph.pieces import PieceRunner
from opcheck.runtimes.protocol import RuntimeFailure

_TO_PYTHON = {*escapes.TO_PYTHON, "equal", "allclose"}
_SIZED_BY_DATA = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "nms"}
_COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne", "less", "greater", "isin"}
_RANKINGS = {"topk", "argmax", "argsort", "sort"}
_MOST_COMPARISONS = 16

Place = tuple[Hashable, int]
"""A line or a node, and which of several on that line."""


@dataclass
class Decisions:
    """Of one run."""

    made: list[tuple[Place, bool | float]] = field(default_factory=list)
    """In order: where, and which way it went or the number that it took."""
    integers: set[int] = field(default_factory=set)
    """What whole numbers were compared with."""
    margins: list[Tensor] = field(default_factory=list)
    """Where the inputs need gradients: each comparison's difference, and each number for Python."""


Decide = Callable[[Inputs], Decisions | None]
"""None for inputs that the model rejects."""


def of_module(runner: ModuleRunner, conditions: Conditions) -> Decide:
    def decide(inputs: Inputs) -> Decisions | None:
        def run(model: torch.nn.Module, *_: Any) -> None:
            # Not the runner's copies, which would cut the gradients off.
            args, kwargs = runner.arguments(
                [v.clone() if torch.is_tensor(v) else v for v in inputs]
            )
            with torch.enable_grad(), watching:
                model(*args, **kwargs)

        watching = _DecisionWatch()
        with contextlib.suppress(Rejected):
            runner.apply(conditions, inputs, run)
            return watching.decisions
        return None

    return decide


def of_file(runner: PieceRunner, pairing: Pairing) -> Decide | None:
    """The conditions of its Ifs, and the sizes that the data decides. None if it has neither."""
    file = runner.file
    watched = {
        node.input(0) if node.op_type == "If" else node.outputs[0]: node
        for node in file.nodes
        if node.op_type == "If" or node.op_type in op_kinds.SIZED_BY_DATA
    }
    read = file.downstream(
        lambda node: (
            not pairing.inputs.keys().isdisjoint(node.inputs)
            and node.op_type not in op_kinds.SIZE_QUERIES
        )
    )
    watched = {
        name: node for name, node in watched.items() if name in read or name in pairing.inputs
    }
    if not watched:
        return None
    edit = Edit(file)
    edit.outputs += [name for name in watched if name not in file.output_names]
    names = [*file.output_names, *edit.outputs]
    path, hurried = runner.save(edit.edited()), None

    def decide(inputs: Inputs) -> Decisions | None:
        nonlocal hurried
        start = time.monotonic()
        try:
            arrays = (hurried or runner).run_path(path, pairing.feeds(inputs), "none")
        except RuntimeFailure:
            return None
        # A made-up setting, such as a length of speech, may keep the file busy for minutes.
        seconds = limits.BRANCH_SECONDS + 2 * (time.monotonic() - start)
        hurried = hurried or PieceRunner(file, runner.worker, seconds)
        pairs = ((node, arrays[names.index(name)]) for name, node in watched.items())
        return Decisions(
            [((n.name, 0), bool(a.all()) if n.op_type == "If" else a.size) for n, a in pairs]
        )

    return decide


class _DecisionWatch(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.decisions = Decisions()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "").split(".")[0]
        if torch.compiler.is_compiling():
            return func(*args, **(kwargs or {}))
        if name.strip("_") in _COMPARISONS and len(args) > 1:
            self._note_comparison(*args[:2])
        elif name in _RANKINGS and getattr(args[0], "requires_grad", False) and args[0].ndim:
            self._note_ranking(args[0])
        elif name in _TO_PYTHON and args and isinstance(args[0], Tensor):
            self._note_comparison(args[0], 0.0)
            args = args[0].detach(), *args[1:]
        result = func(*args, **(kwargs or {}))
        if name in _TO_PYTHON:
            self._note(result if isinstance(result, bool) else float(args[0].real.double().sum()))
        elif name == "cond":
            self._note(bool(args[0]))
        elif name in _SIZED_BY_DATA or _selects_by_mask(name, args):
            self._note(tensors.tensors_in(result)[0].numel())
        return result

    def _note(self, value: bool | float) -> None:
        caller = sys._getframe(2)
        self.decisions.made.append(((source.running_location(caller), caller.f_lasti), value))

    def _note_ranking(self, scores: Tensor) -> None:
        """How far each of a few candidates, such as experts, is behind the best."""
        margins = self.decisions.margins
        if 1 < scores.shape[-1] <= _MOST_COMPARISONS - len(margins):
            for at, own in enumerate(scores.unbind(-1)):
                others = torch.cat([scores[..., :at], scores[..., at + 1 :]], -1)
                margins.append(own - others.amax(-1))

    def _note_comparison(self, one: Any, other: Any) -> None:
        decisions = self.decisions
        if any(getattr(each, "requires_grad", False) for each in (one, other)):
            decisions.margins += [one - other] * (len(decisions.margins) < _MOST_COMPARISONS)
        elif tensors.is_integer(one):
            given = other.flatten()[:4].tolist() if isinstance(other, Tensor) else [other]
            decisions.integers.update(each for each in given if type(each) is int)


def _selects_by_mask(name: str, args: Sequence[Any]) -> bool:
    is_masked = name == "__getitem__" and any(
        t.dtype == torch.bool for t in tensors.tensors_in(args[1])
    )
    return is_masked or (name == "where" and len(args) == 1)
