"""Calls to check, from PyTorch's OpInfo database."""

import contextlib
import functools
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from opcheck.batch.sweep.extra_samples import EXTRA_ARGUMENTS
from opcheck.exporter.private import (
    TorchDispatchMode,
    operator_samples,
    pytree,
    schema_of,
    short_name_of,
)
from opcheck.fx import tensors
from opcheck.isolation.quiet import quiet
from opcheck.support.errors import InputError

_MOST_PER_VARIANT = 2
_MOST_ELEMENTS = 200_000


@dataclass(frozen=True)
class Sample:
    name: str
    op: str
    """What to call it if it yields no graph."""
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self) -> Any:
        args, kwargs = pytree.tree_map_only(torch.Tensor, torch.clone, (self.args, self.kwargs))
        return self.function(*args, **kwargs)


@functools.cache
def operators() -> dict[str, Any]:
    """OpInfos by name, such as ``nn.functional.gelu`` and ``div.trunc_rounding``."""
    try:
        with quiet(), torch.random.fork_rng([]):
            op_db = operator_samples()
    except ModuleNotFoundError as error:
        raise InputError(
            f"PyTorch's operator samples need {error.name}. Install opcheck's sweep extra, or run:"
            f" pip install {error.name}"
        ) from error
    return {info.full_name: info for info in op_db}


def samples_of(
    name: str, dtype: torch.dtype, most: int, translated: Collection[str]
) -> list[Sample]:
    """Some of the operator's samples, and the same inputs on related overloads.

    Python's functions reach only some of the overloads that have a translation. The others are
    reached by aliases, by direct calls, and by the calls that PyTorch makes inside.
    """
    if name in EXTRA_ARGUMENTS:
        return _extra_samples(name, dtype)
    info = operators()[name]
    given = [
        Sample(
            f"{name}[{index}]", f"torch.{info.name}", info.op, (each.input, *each.args), each.kwargs
        )
        for index, each in enumerate(info.sample_inputs("cpu", dtype))
    ]
    chosen = list(filter(_runs, _spread([each for each in given if _is_plain(each)], most)))

    variants: dict[str, list[Sample]] = {}
    for sample in sorted(chosen, key=_is_degenerate):
        for label, function, args, kwargs in _related(info, sample, translated):
            found = variants.setdefault(label, [])
            variant = Sample(f"{sample.name} as {label}", label, function, args, kwargs)
            fresh = all(each.name != variant.name for each in found)
            if len(found) < _MOST_PER_VARIANT and fresh and _runs(variant):
                found.append(variant)
    return [*chosen, *(variant for found in variants.values() for variant in found)]


def _extra_samples(op: str, dtype: torch.dtype) -> list[Sample]:
    function = operator.attrgetter(op)(torch.ops)
    try:
        args = EXTRA_ARGUMENTS[op](lambda *shape: torch.randn(shape).to(dtype))
    except RuntimeError:  # They cannot be made in this dtype.
        return []
    return list(filter(_runs, [Sample(f"{op}[0]", op, function, args, {})]))


def _spread(samples: Sequence[Sample], most: int) -> Sequence[Sample]:
    if len(samples) <= most:
        return samples
    return [samples[index * (len(samples) - 1) // max(most - 1, 1)] for index in range(most)]


def _is_plain(sample: Sample) -> bool:
    found = tensors.tensors_in((sample.args, sample.kwargs))
    dense = all(tensor.layout == torch.strided for tensor in found)
    return dense and sum(tensor.numel() for tensor in found) <= _MOST_ELEMENTS


def _is_degenerate(sample: Sample) -> bool:
    return any(t.ndim == 0 or t.numel() == 0 for t in tensors.tensors_in(sample.args[:1]))


def _runs(sample: Sample) -> bool:
    """Whether PyTorch accepts the call, and it has to do with tensors at all."""
    try:
        return bool(tensors.tensors_in((sample.run(), sample.args)))
    except Exception:
        return False


def _related(info: Any, sample: Sample, translated: Collection[str]) -> Iterator[Any]:
    args, kwargs = sample.args, sample.kwargs
    for alias in info.aliases:
        yield f"torch.{alias.name}", alias.op, args, kwargs

    names = {info.aten_name, info.name.rpartition(".")[2], *(a.name for a in info.aliases)}
    for op in _overloads(frozenset(filter(None, names)), frozenset(translated)):
        kinds = [str(argument.type) for argument in schema_of(op).arguments]
        fitted = tuple(map(_as_scalar_if, kinds, args)) + args[len(kinds) :]
        # Eager PyTorch converts between numbers and tensors where a graph cannot.
        if all(map(_is_of_kind, kinds, fitted)):
            yield str(op), op, fitted, kwargs

    with contextlib.suppress(Exception), _CallRecorder(translated) as recorder:
        sample.run()
    yield from recorder.calls


def _is_of_kind(kind: str, argument: Any) -> bool:
    return "Tensor" in kind if torch.is_tensor(argument) else kind != "Tensor"


def _as_scalar_if(kind: str, argument: Any) -> Any:
    is_wanted = kind == "number" and isinstance(argument, torch.Tensor) and argument.numel()
    return argument.flatten()[0].item() if is_wanted else argument


@functools.cache
def _overloads(names: frozenset[str], translated: frozenset[str]) -> list[Any]:
    wanted = {name.replace(".", "_") for name in names}
    parts = sorted(op.split(".")[1:] for op in translated)
    return [getattr(getattr(torch.ops.aten, n), overload) for n, overload in parts if n in wanted]


@functools.cache
def _sampled_names() -> set[str]:
    return {name for info in operators().values() for name in (info.name, info.aten_name)}


class _CallRecorder(TorchDispatchMode):
    """The calls that PyTorch makes to translated ops that have no samples of their own."""

    def __init__(self, translated: Collection[str]) -> None:
        super().__init__()
        self._translated = translated
        self.calls: list[Any] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        unsampled = str(func) in self._translated and short_name_of(func) not in _sampled_names()
        if (
            unsampled
            and not func.is_view
            and short_name_of(func) not in ("_to_copy", "_local_scalar_dense")
        ):
            copies = pytree.tree_map_only(torch.Tensor, torch.clone, (tuple(args), kwargs or {}))
            self.calls.append((str(func), func, *copies))
        return func(*args, **(kwargs or {}))
