"""A PyTorch function that stands in for one call, exported alone with the call's dynamic sizes."""

import copy
import functools
import io
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
import onnx_ir as ir
import sympy
import torch
import torch._export.utils
from torch.fx.experimental import _config as shape_config
from torch.onnx._internal.exporter import _fx_passes

from opcheck.exporter import compat
from opcheck.exporter.fragments import Fragment
from opcheck.exporter.kernel_cache import forget_recurrent_kernels
from opcheck.fx import tensors
from opcheck.fx.call import Call, is_assertion
from opcheck.fx.program import Program

aten = torch.ops.aten

_NEWEST_TORCHSCRIPT_OPSET = 20
_SCALAR_DTYPES = {torch.SymFloat: torch.float32, torch.SymBool: torch.bool}


@dataclass(frozen=True)
class Traced:
    """A stand-in as a program that takes the call's inputs, through ``as_inputs``."""

    captured: torch.export.ExportedProgram
    """As the function wrote it."""
    program: Program
    """Ready for translation."""
    guards: tuple[Any, ...]
    """What tracing assumed, in the symbols of the call's own sizes."""

    def fragment(self, registry: Any) -> Fragment:
        translate = compat.set_onnx_exporting_flag(compat.translate_program)
        model = translate(self.program.exported, registry=registry).model
        return Fragment.of(model, self.program.onnx_inputs(range(len(self.program.inputs))))


class _StandIn(torch.nn.Module):
    def __init__(self, call: Call, function: Callable[..., Any]) -> None:
        super().__init__()
        self._run = functools.partial(run_stand_in, call, function)
        self._metadata = lambda: call.inputs

    def forward(self, *inputs: Any) -> tuple[Any, ...]:
        values = list(inputs)
        if torch.jit.is_tracing():
            return tuple(self._run(values))
        known: dict[Any, Any] = {}
        for size, own in _symbolic_sizes(self._metadata(), values):
            if size.node.expr in known:
                torch._check(own == known[size.node.expr])
            known.setdefault(size.node.expr, own)
        for index, metadata in enumerate(self._metadata()):
            if type(metadata) in _SCALAR_DTYPES:
                values[index] = values[index].item()
        return tuple(self._run(values))


def run_stand_in(call: Call, function: Callable[..., Any], values: Sequence[Any]) -> list[Any]:
    """The outputs that the graph uses. Tensors lose their strides, as they do in ONNX."""
    on_cpu = call.map_arguments(lambda a: torch.device("cpu") if type(a) is torch.device else a)
    args, kwargs = on_cpu.bind([v.contiguous() if torch.is_tensor(v) else v for v in values])
    return call.select(function(*args, **kwargs))


def as_inputs(call: Call, values: Sequence[Any]) -> list[Any]:
    """``torch.export`` takes no symbolic float or bool, so those travel as tensors."""
    return [
        torch.tensor(value, dtype=dtype)
        if (dtype := _SCALAR_DTYPES.get(type(metadata)))
        else (value.detach().cpu().contiguous() if torch.is_tensor(value) else value)
        for metadata, value in zip(call.inputs, values, strict=True)
    ]


@compat.set_onnx_exporting_flag
def trace(call: Call, function: Callable[..., Any], values: Sequence[Any], registry: Any) -> Traced:
    """``function`` takes the op's own arguments, and ``values`` are an example of its inputs."""
    _list_composite_ops_once()
    # Tensors that share memory would be traced as one.
    inputs = tuple(
        torch.empty_like(value) if torch.is_tensor(value) else value
        for value in as_inputs(call, values)
    )
    axes = tuple(map(_dynamic_axes, call.inputs))
    forget_recurrent_kernels()
    capture = compat.CAPTURE_STRATEGIES[0]()
    result = capture(_StandIn(call, function), inputs, {}, (axes,) if any(axes) else None)
    if (captured := result.exported_program) is None:
        raise result.exception or RuntimeError("torch.export gave no program")
    is_stuck = not (registry.is_registered(call.target) or _can_decompose(call.target))
    if is_stuck and captured.graph.find_nodes(op="call_function", target=call.target):
        raise NotImplementedError(f"it still calls {call.op}")
    with shape_config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        program = Program(_prepare(captured, registry))
    return Traced(captured, program, tuple(_guards(call, program)))


def trace_with_torchscript(call: Call, values: Sequence[Any], opset: int) -> Fragment:
    """The call as the TorchScript exporter translates it. That one records no guards."""
    if not all(map(torch.is_tensor, call.inputs)):
        raise NotImplementedError("the tracer takes only tensors")
    names = [f"input_{slot}" for slot in range(len(values))]
    opset = min(opset, _NEWEST_TORCHSCRIPT_OPSET)
    file = io.BytesIO()
    with warnings.catch_warnings():
        # The tracer warns when it bakes a value in.
        warnings.simplefilter("error", torch.jit.TracerWarning)
        torch.onnx.export(
            _StandIn(call, call.target).eval(),
            tuple(value.clone() for value in as_inputs(call, values)),
            file,  # type: ignore[arg-type]
            dynamo=False,
            opset_version=opset,
            input_names=names,
            dynamic_axes={
                name: list(_dynamic_axes(metadata) or ())
                for name, metadata in zip(names, call.inputs, strict=True)
            },
        )
    model = ir.from_proto(onnx.load_from_string(file.getvalue()))
    for node in model.graph.all_nodes():
        if node.domain:
            raise NotImplementedError(f"{node.domain}.{node.op_type} is no standard op")
        node.version = opset
    return Fragment.of(model, [names.index(str(value.name)) for value in model.graph.inputs])


def _prepare(captured: torch.export.ExportedProgram, registry: Any) -> Any:
    """Decomposing takes half a second even when there is nothing to decompose."""
    prepared = copy.copy(captured)
    prepared._graph_module = module = copy.deepcopy(captured.graph_module)
    nodes = [node for node in module.graph.nodes if isinstance(node.target, torch._ops.OpOverload)]
    for node in nodes:
        # What torch.tensor() and Tensor.to() leave, in nearly every stand-in.
        if node.target in (aten.detach_.default, aten.lift_fresh_copy.default):
            node.target = aten.clone.default
        elif node.target is aten.to.dtype and len(node.args) == 2:
            node.target, node.kwargs = aten._to_copy.default, {"dtype": node.args[1]}
            node.args = node.args[:1]
    if list(module.children()) or not all(
        not op._schema.is_mutable and (registry.is_registered(op) or is_assertion(str(op)))
        for op in (node.target for node in nodes)
    ):
        return compat.decompose_program(captured, registry=registry)
    _fx_passes.insert_type_promotion_nodes(module)
    _fx_passes.remove_assertion_nodes(module)
    return prepared


def _can_decompose(op: Any) -> bool:
    is_op = isinstance(op, torch._ops.OpOverload)
    return is_op and (op in torch._decomp.decomposition_table or op._can_decompose())


@functools.cache
def _list_composite_ops_once() -> None:
    """torch looks for new C++ ops fifty times in each decomposition."""
    utils: Any = torch._export.utils
    utils._materialize_cpp_cia_ops = functools.cache(utils._materialize_cpp_cia_ops)


def _is_symbolic(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and bool(size.node.expr.free_symbols)


def _dynamic_axes(metadata: Any) -> Any:
    automatic = torch.export.Dim.AUTO
    if torch.is_tensor(metadata):
        sizes = enumerate(metadata.shape)
        return {axis: automatic for axis, size in sizes if _is_symbolic(size)} or None
    return automatic if _is_symbolic(metadata) else None


def _symbolic_sizes(metadata: Sequence[Any], values: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
    """Each symbolic size in the metadata, with what the values have in its place."""
    for recorded, value in zip(metadata, values, strict=True):
        if torch.is_tensor(recorded):
            pairs = zip(recorded.shape, value.shape, strict=True)
            yield from (pair for pair in pairs if _is_symbolic(pair[0]))
        elif _is_symbolic(recorded):
            yield recorded, value


def _guards(call: Call, program: Program) -> Iterator[Any]:
    inputs = [node.meta["val"] for node in program.inputs]
    meanings: dict[Any, Any] = {}
    assumed, environment = [], None
    for size, own in _symbolic_sizes(call.inputs, inputs):
        expression = own.node.expr if isinstance(own, torch.SymInt) else sympy.Integer(own)
        environment = own.node.shape_env if isinstance(own, torch.SymInt) else environment
        if expression.is_Symbol and expression not in meanings:
            meanings[expression] = size.node.expr
        else:
            assumed.append((expression, size.node.expr))
    yield from (sympy.Eq(own.xreplace(meanings), size) for own, size in assumed)
    if environment is not None:
        # torch turns a comparison with a number into a narrower range, and keeps no guard for it.
        for symbol, size in meanings.items():
            bounds = environment.var_to_range[symbol]
            yield from [size >= bounds.lower] if bounds.lower > 1 else ()
            yield from [size <= bounds.upper] if bounds.upper < sys.maxsize - 1 else ()
        asserted = tensors.leaves(list(environment.deferred_runtime_asserts.values()))
        for guard in (*environment.guards, *asserted):
            expression = environment.replace(guard.expr)
            if expression.free_symbols and expression.free_symbols <= meanings.keys():
                yield expression.xreplace(meanings)
