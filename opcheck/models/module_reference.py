"""A module or an exported program as the reference, run in eager mode."""

import contextlib
import inspect
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opcheck.checks.oracle import ModuleOracle
from opcheck.config.options import Options
from opcheck.exporter.private import pytree
from opcheck.exporter.steps import split_arguments
from opcheck.fx import containers, source, tensors
from opcheck.models.candidates import TIMES_NODE_TIMEOUT
from opcheck.models.module_runs import Conditions, ModuleRunner, Rejected
from opcheck.models.recording import Injector, Recorder, Recording
from opcheck.models.reference import Disturbed, extends
from opcheck.models.trace import Entry, Trace
from opcheck.results.base import Location
from opcheck.runtimes.protocol import Array
from opcheck.support.errors import InputError


class ModuleReference:
    """Make it only in a process of opcheck's own: it may change the module's mode and device."""

    def __init__(self, model: Any, args: Any, kwargs: Any, options: Options, traced: bool) -> None:
        self.caveats: list[str] = []
        if isinstance(model, torch.export.ExportedProgram):
            args, kwargs = _program_arguments(model, args, kwargs)
            named = model.module()
            model = _Interpreted(named)
        else:
            named = model
            training = [each for each in model.modules() if getattr(each, "training", False)]
            if any(map(_heeds_the_mode, training)):
                self.caveats.append("The module is in training mode. It was compared in eval mode.")
            if training:
                model.eval()
        if not tensors.has_data([*model.parameters(), *model.buffers()]):
            raise InputError("The reference has no weights, so there is nothing to compare with.")
        arguments = split_arguments(args, kwargs)
        _look_into(arguments)
        self.model, self.exportable = model, named
        self.oracle = ModuleOracle(model, arguments, select=_numbers)
        self.example = self.oracle.example
        paths = [path for path, _ in pytree.tree_flatten_with_path(arguments)[0]]
        self.input_names = [_input_name(named, path) for path in paths]
        self.output_names: list[str] = []
        held = tensors.tensors_in([*self.example, *model.parameters()])
        self.computes_in_half = traced or any(each.dtype in tensors.HALVES for each in held)
        self.limits = options.timeout * TIMES_NODE_TIMEOUT, options.memory_limit_gb

    def run(self, inputs: Sequence[Any], made_up: bool = False) -> list[Tensor]:
        if inputs is not self.example:
            outputs: list[Tensor] = self.oracle.run(inputs, self.limits if made_up else None)
            return outputs
        if not self.output_names:
            # The module may run only with gradients, which the oracle finds out below.
            with contextlib.suppress(Rejected):
                self.output_names, kinds = self.oracle.call(ModuleRunner.apply, inputs, _returned)
                for kind in kinds:
                    containers.register(kind)
        outputs = self.oracle.run_example()
        if len(self.output_names) != len(outputs):
            self.output_names = [""] * len(outputs)
        return outputs

    def draw(self, inputs: Sequence[Any], seed: int) -> list[Tensor]:
        return self.oracle.draw(inputs, seed)

    def noise(self, inputs: Sequence[Any]) -> Iterable[Sequence[Any]]:
        return self.oracle.noise(inputs)

    def leaves_of(self, input_set: Any) -> list[Any]:
        if isinstance(input_set, Mapping) and input_set.keys() == set(self.input_names):
            return [input_set[name] for name in self.input_names]
        return self.oracle.leaves_of(input_set)

    def trace(self, inputs: Sequence[Any]) -> Trace:
        recording: Recording = self.oracle.call(_record, inputs, self.limits[1] * 1e9)
        return recording.as_trace(_weights(self.model))

    def disturbed(self, inputs: Sequence[Any], entries: Collection[Entry]) -> Disturbed:
        def run(errors: Mapping[Entry, Array]) -> list[Tensor]:
            by_key = {entry.key: error for entry, error in errors.items()}
            return _numbers(self.oracle.call(_run_with_errors, inputs, by_key))

        return run

    def weights_like(self, shape: Sequence[int]) -> Iterable[Array]:
        held = _weights(self.model).values()
        return (tensors.to_array(each) for each in held if extends(each.shape, shape))

    def weight(self, entry: Entry) -> Array:
        return entry.value


class _Interpreted(torch.nn.Module):
    """A program has no running modules and lines, but its nodes remember them."""

    def __init__(self, program: torch.fx.GraphModule) -> None:
        super().__init__()
        self.program = program
        self.running: list[torch.fx.Node] = []

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        running = self.running

        class Noting(torch.fx.Interpreter):
            def run_node(self, node: torch.fx.Node) -> Any:
                running[:] = [node]
                return super().run_node(node)

        leaves = pytree.tree_leaves((args, kwargs))
        outputs = Noting(self.program).run(*leaves, enable_io_processing=False)
        return self.program.graph.process_outputs(outputs)

    def place(self) -> tuple[str, Location | None]:
        if not self.running or self.running[0].op == "output":
            return "", None
        return source.module_of(self.running[0]), source.location_of(self.running[0])


def _heeds_the_mode(module: torch.nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule):
        return False
    code = getattr(module.forward, "__code__", None)
    return "training" in getattr(code, "co_names", ())


def _record(
    runner: ModuleRunner, conditions: Conditions, inputs: Sequence[Any], most_bytes: float
) -> Recording:
    recorder = Recorder(_weights(runner.model), inputs, most_bytes)
    if isinstance(runner.model, _Interpreted):
        recorder.place = runner.model.place
    else:
        recorder.follow_modules(runner.model)
    with recorder.entered():
        outputs = runner.run(conditions, inputs)
    return recorder.finish(_numbers(outputs))


def _run_with_errors(
    runner: ModuleRunner, conditions: Conditions, inputs: Sequence[Any], errors: Mapping[Any, Array]
) -> Any:
    with Injector(errors).entered():
        return runner.run(conditions, inputs)


def _returned(model: Any, args: Any, kwargs: Any) -> tuple[list[str], list[type]]:
    """The names of the outputs, and the types of the objects that some of them are in."""
    returned = model(*args, **kwargs)
    kinds = _look_into(returned)
    found = pytree.tree_flatten_with_path(returned)[0]
    names = [_joined(path) for path, leaf in found if isinstance(leaf, Tensor | int | float)]
    return [name if any(map(str.isalpha, name)) else "" for name in names], kinds


def _look_into(value: Any) -> list[type]:
    """From now on, the tensors in a cache or a dataclass are leaves like any others."""
    holders = [leaf for leaf in tensors.leaves(value) if containers.flatten(leaf)[0]]
    kinds = containers.unknown_types(holders)
    for kind in kinds:
        containers.register(kind)
    return kinds


def _numbers(leaves: Sequence[Any]) -> list[Tensor]:
    return [torch.as_tensor(leaf) for leaf in leaves if isinstance(leaf, Tensor | int | float)]


def _weights(model: torch.nn.Module) -> dict[str, Tensor]:
    owner = model.program if isinstance(model, _Interpreted) else model
    return dict(itertools.chain(owner.named_parameters(), owner.named_buffers()))


def _program_arguments(program: torch.export.ExportedProgram, args: Any, kwargs: Any) -> Any:
    if not isinstance(args, Tensor) and not args and not kwargs:
        if program.example_inputs is None:
            raise InputError("The exported program has no example inputs, so give some.")
        args, kwargs = program.example_inputs
    args, kwargs = split_arguments(args, kwargs)
    spec = program.call_spec.in_spec
    _, order = pytree.tree_unflatten([None] * spec.num_leaves, spec)
    return args, {key: kwargs[key] for key in (*order, *kwargs) if key in kwargs}


def _input_name(model: Any, path: Sequence[Any]) -> str:
    group, first, *inner = path
    if group.idx == 1:
        return _joined([first, *inner])
    if isinstance(model, torch.jit.ScriptModule):
        method: Any = model.forward
        names = [argument.name for argument in method.schema.arguments[1:]]
    else:
        parameters = inspect.signature(model.forward).parameters.values()
        names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return f"{names[first.idx]}.{_joined(inner)}".strip(".") if first.idx < len(names) else ""


def _joined(path: Sequence[Any]) -> str:
    return ".".join(str(part).strip("[].'") for part in path)
