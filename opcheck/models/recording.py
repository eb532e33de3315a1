"""Recording the ops of an eager run, with their values, modules and lines. No capture is needed."""

import contextlib
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from opcheck.exporter.private import TorchDispatchMode, pytree, storage_id_of
from opcheck.fx import control_flow, source, tensors
from opcheck.fx.call import Call
from opcheck.models.trace import Entry, Trace
from opcheck.results.base import Location
from opcheck.runtimes.protocol import Array

Key = tuple[str, int, int]
"""An op, the number of its call in the run, and the position of its output."""

_READ_ONLY_SIZES = ("_like", ".new_")


@dataclass(frozen=True)
class _Record:
    storage: int
    layout: tuple[torch.dtype, int, tuple[int, ...], tuple[int, ...]]
    op: str = ""
    inputs: tuple[int, ...] = ()
    module: str = ""
    location: Location | None = None
    key: Key | None = None
    reach: int = 0


@dataclass
class Recording:
    """Flat, and with each storage once and the weights by name, so that it can leave a process."""

    records: list[_Record] = field(default_factory=list)
    storages: list[Array | str] = field(default_factory=list)
    inputs: dict[int, int] = field(default_factory=dict)
    outputs: list[int] = field(default_factory=list)

    def as_trace(self, weights: Mapping[str, Tensor]) -> Trace:
        trace = Trace()
        for record in self.records:
            held = self.storages[record.storage]
            owner = (
                weights[held].detach().cpu() if isinstance(held, str) else tensors.from_array(held)
            )
            dtype, *place = record.layout
            tensor = torch.empty(0, dtype=dtype).set_(owner.untyped_storage(), *place)
            inputs = [trace.entries[index] for index in record.inputs]
            is_stored = isinstance(held, str) or not (record.op or record.reach)
            weight = (held if isinstance(held, str) else "a constant") if is_stored else ""
            names = record.module, record.location, record.key, weight
            trace.add(Entry(_view(tensor), record.op, inputs, *names, record.reach))
        trace.inputs = {position: trace.entries[at] for position, at in self.inputs.items()}
        trace.outputs = [trace.entries[at] for at in self.outputs]
        return trace


class TooMuchToRecord(MemoryError):
    """The values of the run pass the memory limit."""


class _Counting(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        # Each op apart, since autograd's own calls, such as detach, vary from run to run.
        self._calls: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if inside := control_flow.IMPLEMENTATIONS.get(Call(func, (), {}, (), None, None).op):
            with self:
                return inside(*args, **(kwargs or {}))
        return self._called(func, args, kwargs)

    def _called(self, func: Any, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def counted(self, func: Any) -> tuple[str, int]:
        self._calls[op := str(getattr(func, "overloadpacket", func))] += 1
        return op, self._calls[op]

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        # Attention in pieces, as most files have it. TorchScript would fuse ops out of sight.
        with sdpa_kernel(SDPBackend.MATH), torch.jit.optimized_execution(False), self:
            yield


class Recorder(_Counting):
    def __init__(self, weights: Mapping[str, Tensor], inputs: Sequence[Any], most_bytes: float):
        super().__init__()
        self.recording = Recording()
        self.errors: Mapping[Any, Array] = {}
        """To add to the outputs of some ops, by their keys."""
        self.place: Callable[[], tuple[str, Location | None]] = self._running_place
        self._room = most_bytes
        self._modules = [""]
        self._weights = {_address(w): name for name, w in weights.items() if _is_plain(w)}
        self._storages: dict[int, int] = {}
        self._latest: dict[tuple[int, Any], int] = {}
        self._writers: dict[int, int] = {}
        # A run may replace a buffer, whose address would then go to another tensor.
        self._alive = list(weights.values())
        for position, value in enumerate(inputs):
            if _is_plain(value):
                self.recording.inputs[position] = self._add(value, reach=1 << position)

    def follow_modules(self, model: torch.nn.Module) -> None:
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                module.register_forward_pre_hook(lambda *_, name=name: self._modules.append(name))
                module.register_forward_hook(self._leave, always_call=True)

    def finish(self, outputs: Sequence[Any]) -> Recording:
        self.recording.outputs = [self._find(torch.as_tensor(output)) for output in outputs]
        return self.recording

    def _called(self, func: Any, args: Any, kwargs: Any) -> Any:
        op, number = self.counted(func)
        read = tuple(self._find(each) for each in _plain_tensors((args, kwargs)))
        written = list(_written(func, args, kwargs or {}))
        for tensor in written:
            self._keep_as_it_is(tensor)
        result = _with_errors(func, func(*args, **(kwargs or {})), (op, number), self.errors)
        reach = 0
        for index in () if any(part in op for part in _READ_ONLY_SIZES) else read:
            reach |= self.recording.records[index].reach
        module, location = self.place()
        for position, output in enumerate(pytree.tree_leaves(result)):
            if _is_plain(output):
                names = {"module": module, "location": location, "key": (op, number, position)}
                index = self._add(output, op=op, inputs=read, reach=reach, **names)
                if any(output is each for each in written):
                    self._writers[_address(output)] = index
        return result

    def _leave(self, *_: object) -> None:
        self._modules.pop()

    def _running_place(self) -> tuple[str, Location | None]:
        return self._modules[-1], source.running_location(sys._getframe())

    def _find(self, tensor: Tensor) -> int:
        address, records = _address(tensor), self.recording.records
        index = self._latest.get((address, _layout(tensor)))
        writer = self._writers.get(address)
        if writer is None or (index is not None and index >= writer):
            return self._add(tensor) if index is None else index
        # It was changed through another view of its memory.
        last, before = records[writer], () if index is None else (index,)
        reach = last.reach | sum(records[each].reach for each in before)
        names = {"module": last.module, "location": last.location}
        return self._add(tensor, op=last.op, inputs=(*before, writer), reach=reach, **names)

    def _add(self, tensor: Tensor, **fields: Any) -> int:
        address, recording = _address(tensor), self.recording
        self._alive.append(tensor)  # Or its address would be used again.
        if address not in self._storages:
            self._storages[address] = len(recording.storages)
            recording.storages.append(self._weights.get(address) or self._bytes_of(tensor))
        recording.records.append(_Record(self._storages[address], _layout(tensor), **fields))
        self._latest[address, _layout(tensor)] = len(recording.records) - 1
        return len(recording.records) - 1

    def _keep_as_it_is(self, tensor: Tensor) -> None:
        self._weights.pop(address := _address(tensor), None)
        if (number := self._storages.pop(address, None)) is not None:
            held = self.recording.storages[number]
            self.recording.storages[number] = held if isinstance(held, str) else held.copy()

    def _bytes_of(self, tensor: Tensor) -> Array:
        self._room -= tensor.untyped_storage().nbytes()
        if self._room < 0:
            raise TooMuchToRecord
        return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage().cpu()).numpy()


class Injector(_Counting):
    """Adds errors to the outputs of some ops, in a run that goes as the recorded one did."""

    def __init__(self, errors: Mapping[Any, Array]) -> None:
        super().__init__()
        self._errors = errors

    def _called(self, func: Any, args: Any, kwargs: Any) -> Any:
        result = func(*args, **(kwargs or {}))
        return _with_errors(func, result, self.counted(func), self._errors)


def _with_errors(func: Any, result: Any, call: tuple[str, int], errors: Mapping[Any, Array]) -> Any:
    if not errors:
        return result
    outputs, structure = pytree.tree_flatten(result)
    for position, output in enumerate(outputs):
        error = errors.get((*call, position))
        if error is not None and error.size == output.numel():
            # A view shares its memory with a value that has other readers.
            outputs[position] = output.clone() if func.is_view else output
            outputs[position].add_(tensors.from_array(error).reshape(output.shape).to(output))
    return pytree.tree_unflatten(outputs, structure)


def _written(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[Tensor]:
    schema = getattr(func, "_schema", None)
    for position, argument in enumerate(schema.arguments if schema and schema.is_mutable else ()):
        if argument.alias_info and argument.alias_info.is_write:
            given = args[position] if position < len(args) else kwargs.get(argument.name)
            yield from _plain_tensors(given)


def _plain_tensors(values: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(values) if _is_plain(leaf)]


def _is_plain(value: Any) -> bool:
    plain = type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided
    return bool(plain and not (value.is_quantized or value.is_nested or value.is_meta))


def _address(tensor: Tensor) -> int:
    return int(storage_id_of(tensor))


def _layout(tensor: Tensor) -> tuple[torch.dtype, int, tuple[int, ...], tuple[int, ...]]:
    return tensor.dtype, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride()


def _view(tensor: Tensor) -> Array:
    real = tensors.as_real(tensor)
    is_exotic = real.is_floating_point() and real.dtype not in (torch.float32, torch.float16)
    return tensors.to_array(real) if is_exotic else real.numpy()
