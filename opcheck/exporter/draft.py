"""A capture that does not stop: where torch cannot go on, it notes why and uses the real values.

The graph holds only the path that the example takes. It is for checking nodes, never for shipping.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import sympy
import torch
from torch._library.utils import has_fake_kernel, is_builtin
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.symbolic_shapes import ShapeEnv, free_unbacked_symbols
from torch.utils import _pytree as pytree

from opcheck.exporter import compat
from opcheck.exporter.kernel_cache import forget_recurrent_kernels
from opcheck.exporter.observed import Guard, InputAxis, observing
from opcheck.fx import containers, source, tensors
from opcheck.results.base import Location

COMPARISONS = ("equal", "allclose")
_WRAPPED = "wrapped"
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclass(frozen=True)
class Obstacle:
    """A place where an ordinary capture stops."""

    stack: tuple[Location, ...]
    function: str = ""
    """The torch function that was running, if any."""
    error: Exception | None = None
    """What it raised. None where torch needed to know something that depends on the data."""
    is_condition: bool = False
    """Whether what it needed to know was true or false, rather than a number."""
    origins: tuple[tuple[str, Location | None], ...] = ()
    """The torch functions that gave the unknown numbers, with their lines."""


@dataclass
class LeftOut:
    """What a draft runs on real tensors, so that its results are constants in the graph."""

    lines: set[Location] = field(default_factory=set)
    modules: set[type] = field(default_factory=set)

    def __bool__(self) -> bool:
        return bool(self.lines or self.modules)


@dataclass
class Draft:
    """The program, or else the error, and all that was passed on the way."""

    program: torch.export.ExportedProgram | None = None
    error: Exception | None = None
    obstacles: list[Obstacle] = field(default_factory=list)
    guards: list[Guard] = field(default_factory=list)


def capture_draft(
    module: torch.nn.Module,
    inputs: Sequence[torch.Tensor],
    layout: containers.Layout,
    dynamic: Collection[InputAxis] = (),
    left_out: LeftOut | None = None,
) -> Draft:
    """``layout`` makes ``(args, kwargs)`` of the inputs, which are the program's own.

    Without ``left_out``, which may be empty, the capture stops as an ordinary one does.
    """
    draft = Draft()
    example = tuple(tensor.detach().clone() for tensor in inputs)
    axes = tuple(
        {axis: torch.export.Dim.AUTO for axis in range(tensor.ndim) if (leaf, axis) in dynamic}
        for leaf, tensor in enumerate(example)
    )
    forget_recurrent_kernels()
    with observing(example) as seen, contextlib.ExitStack() as stack:
        passage = None if left_out is None else _Passage(draft, seen.guards, left_out)
        if passage:
            stack.enter_context(passage.with_real_values(module))
        wrapper = _TensorsInAndOut(module, layout, passage)
        capture = compat.set_onnx_exporting_flag(compat.CAPTURE_STRATEGIES[0]().__call__)
        result = capture(wrapper, example, {}, (axes,) if dynamic else None)
    draft.program, draft.error = result.exported_program, result.exception
    draft.guards = seen.guards[: passage.sound_guards if passage else None]
    return draft


def tidy(program: torch.export.ExportedProgram, name: str) -> None:
    """Drop what a decomposed draft's assumptions left, and give modules their true paths."""
    for node in reversed(program.graph.nodes):
        is_number = isinstance(node.meta.get("val"), _SYMBOLIC)
        if node.op == "call_function" and is_number and not node.users:
            program.graph.erase_node(node)
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            if stack := node.meta.get("nn_module_stack"):
                node.meta["nn_module_stack"] = {
                    key: ((name + str(path).removeprefix(_WRAPPED)).lstrip("."), kind)
                    for key, (path, kind) in stack.items()
                }


class _TensorsInAndOut(torch.nn.Module):
    def __init__(
        self, module: torch.nn.Module, layout: containers.Layout, passage: "_Passage | None"
    ) -> None:
        super().__init__()
        self.add_module(_WRAPPED, module)
        self.layout = layout
        self.passage = passage

    def forward(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        args, kwargs = self.layout.rebuild(inputs)
        with self.passage or contextlib.nullcontext():
            returned = getattr(self, _WRAPPED)(*args, **kwargs)
        return [*containers.flatten(returned)[0], *(self.passage.kept if self.passage else ())]


class _Passage(torch.overrides.TorchFunctionMode):
    """Sees each torch call of the model, and runs those that capture cannot on real tensors."""

    def __init__(self, draft: Draft, guards: list[Guard], left_out: LeftOut) -> None:
        super().__init__()
        self._draft = draft
        self._guards = guards
        self._left_out = left_out
        self._running = ""
        self._is_real = False
        self._origins: dict[sympy.Symbol, tuple[str, Location | None]] = {}
        self.kept: list[torch.Tensor] = []
        """The inputs of such calls. Nothing else may read them, and their nodes would be lost."""
        self.sound_guards: int | None = None
        """How many guards came before the first real tensor, whose fixed sizes spoil the rest."""

    @contextlib.contextmanager
    def with_real_values(self, model: torch.nn.Module) -> Iterator[None]:
        def on_assumption(shapes: Any, unknown: Any, value: Any) -> None:
            origins = [self._origins[s] for s in unknown.free_symbols if s in self._origins]
            # torch 2.9 reads a boolean tensor as a number.
            is_condition = value in (sympy.true, sympy.false) or self._running == "__bool__"
            if not self._is_real:
                stack = source.live_stack()
                obstacle = Obstacle(stack, self._running, None, is_condition, tuple(origins))
                self._draft.obstacles.append(obstacle)

        def keep_fake(mode: Any, op: Any, fake_in: Any, real_in: Any, fake: Any, real: Any) -> Any:
            return fake

        with (
            torch._functorch.config.patch(fake_tensor_propagate_real_tensors=True),
            # Holding each fake result against the real one would fix all its sizes.
            mock.patch.object(
                FakeTensorMode, "_maybe_infer_fake_kernel_from_pytree_out", keep_fake
            ),
            mock.patch.object(ShapeEnv, "_log_real_tensor_propagation", on_assumption),
            contextlib.ExitStack() as patches,
        ):
            for module in model.modules():
                if type(module) in self._left_out.modules:
                    real = functools.partial(self._run_left_out, module.forward)
                    patches.enter_context(mock.patch.object(module, "forward", real))
            yield

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        lines = self._left_out.lines
        if self._is_real or (lines and name != "__get__" and _current_line() in lines):
            return self._really(func, args, kwargs)
        self._running = name
        try:
            _require_capturable(func, name)
            result = func(*args, **kwargs)
        except Exception as error:
            obstacle = Obstacle(source.live_stack(), name, error)
            try:
                result = self._really(func, args, kwargs)
            except Exception:
                raise error from error.__cause__
            self._draft.obstacles.append(obstacle)
        finally:
            self._running = ""
        for leaf in tensors.leaves(result):
            if isinstance(leaf, (FakeTensor, *_SYMBOLIC)):
                for symbol in free_unbacked_symbols(leaf) - self._origins.keys():
                    self._origins[symbol] = name, _current_line()
        return result

    def _run_left_out(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Its Python code gets real tensors too, and with them plain sizes."""
        with mock.patch.object(self, "_is_real", True):
            args, kwargs = self._real_arguments(args, kwargs)
            return forward(*args, **kwargs)

    def _real_arguments(self, args: Any, kwargs: Any) -> Any:
        if self.sound_guards is None:
            self.sound_guards = len(self._guards)
        with mock.patch.object(self, "_is_real", True):
            real = pytree.tree_map(_real, (args, kwargs))
        computed = tensors.tensors_in((args, kwargs))
        self.kept += [t for t in computed if isinstance(t, FakeTensor) and not _is_weight(t)]
        return real

    def _really(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        args, kwargs = self._real_arguments(args, kwargs)
        with (
            torch._C.DisableTorchFunction(),
            disable_proxy_modes_tracing(),
            unset_fake_temporarily(),
            torch.no_grad(),
        ):
            return func(*args, **kwargs)


class NoFakeKernel(RuntimeError):
    """A custom op does not say what shapes it returns."""


def _require_capturable(func: Any, name: str) -> None:
    """With real tensors at hand, torch passes these in silence, though an export stops."""
    op = getattr(func, "default", None) if isinstance(func, torch._ops.OpOverloadPacket) else func
    if isinstance(op, torch._ops.OpOverload) and not is_builtin(op) and not has_fake_kernel(op):
        raise NoFakeKernel(f"{op} has no fake kernel")
    if name in COMPARISONS:
        raise RuntimeError(f"{name} gives a bool that depends on the data")


def _is_weight(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter)


def _current_line() -> Location | None:
    return source.own_line(source.live_stack())


def _real(value: Any) -> Any:
    if isinstance(value, FakeTensor):
        if value.real_tensor is None:
            raise LookupError("torch kept no values for this tensor")
        return value.real_tensor
    if isinstance(value, slice):
        return slice(*map(_real, (value.start, value.stop, value.step)))
    plain = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}.get(type(value))
    return plain(value) if plain else value
