"""All that ``fix`` does otherwise than a plain export, and an exporter that follows it."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import onnx_ir as ir
import torch
from torch.export import ExportedProgram

from opcheck.exporter import fragments, kept_calls, optimizer_rules
from opcheck.exporter.private import pytree
from opcheck.exporter.steps import Exporter
from opcheck.mend import barriers, declared_shapes, folding

Context = Callable[[], contextlib.AbstractContextManager[Any]]


@dataclass(frozen=True, eq=False)
class CallCure:
    """Another translation for the calls of one signature."""

    done: str
    translations: Mapping[str, fragments.Translation]
    """By signature: the call's own, and that of its float32 twin if that is wrong too."""
    added_nodes: int = 0
    snippet: str = ""
    slowdown: float | None = None
    timed_on: int = 0
    """As in ``Change``."""


@dataclass(frozen=True)
class Plan:
    """The empty plan is a plain export."""

    module: torch.nn.Module | None = None
    """A changed copy, to be captured in place of the subject's, which stays the reference."""
    while_capturing: tuple[Context, ...] = ()
    """In force during capture alone, so the reference never sees them."""
    separates_inputs: bool = False
    strict: bool = False
    kept: frozenset[str] = frozenset()
    """Captured sites that are neither decomposed nor promoted."""
    folded: frozenset[folding.Key] = frozenset()
    cures: Mapping[str, CallCure] = field(default_factory=dict)
    forgets_shapes: bool = False
    optimizes: bool = True
    skipped_rules: frozenset[str] = frozenset()
    unfused: frozenset[barriers.Place] = frozenset()
    open_axes: frozenset[declared_shapes.OutputAxis] = frozenset()

    def captured_with(self, *contexts: Context, **fields: Any) -> "Plan":
        """Without what goes by the names of nodes, which differ from one capture to the next."""
        patches = (*self.while_capturing, *contexts)
        return replace(
            self, while_capturing=patches, kept=frozenset(), folded=frozenset(), **fields
        )

    @property
    def way_of_capture(self) -> tuple[object, ...]:
        return self.module, self.while_capturing, self.separates_inputs, self.strict


class PlannedExporter(Exporter):
    """The user's export, changed by a plan. Only for a process of opcheck's own."""

    def __init__(self, plain: Exporter, plan: Plan) -> None:
        super().__init__(plain.settings)
        self.plan = plan
        self.optimizes = plain.optimizes and plan.optimizes
        self.rules_that_acted: dict[str, None] = {}
        table = {k: v for cure in plan.cures.values() for k, v in cure.translations.items()}
        self.registry = fragments.with_translations(plain.registry, table)

    def capture(self, model: Any, args: Any, for_onnx: bool = True) -> ExportedProgram:
        if self.plan.separates_inputs:
            args, keywords = _separated((args, self.settings.get("kwargs")))
            self.settings = {**self.settings, "kwargs": keywords}
        model = model if self.plan.module is None else self.plan.module
        with entered(self.plan.while_capturing):
            if self.plan.strict:
                return self.capture_strictly(model, args)
            return super().capture(model, args, for_onnx)

    def decompose(self, captured: ExportedProgram) -> ExportedProgram:
        decomposed = kept_calls.decompose_keeping(captured, self.plan.kept, super().decompose)
        with torch.no_grad():
            folding.fold(decomposed, self.plan.folded)
        return decomposed

    def optimize(self, model: ir.Model) -> ir.Model:
        if self.plan.forgets_shapes:
            declared_shapes.forget_inner(model)
        with optimizer_rules.leaving_out(self.plan.skipped_rules) as self.rules_that_acted:
            model = super().optimize(model)
        barriers.insert(model, self.plan.unfused)
        declared_shapes.open_axes(model, self.plan.open_axes)
        return model


@contextlib.contextmanager
def entered(contexts: Iterable[Context]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context())
        yield


def _separated(arguments: Any) -> Any:
    """A tensor that is passed twice would be captured as one input."""
    seen: set[int] = set()

    def own(tensor: torch.Tensor) -> torch.Tensor:
        is_repeat = id(tensor) in seen
        seen.add(id(tensor))
        return tensor.clone() if is_repeat else tensor

    return pytree.tree_map_only(torch.Tensor, own, arguments)
