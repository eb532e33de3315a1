"""opcheck's own formulations, for ops that ONNX lacks or gets wrong."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from opcheck.mend.formulations import formulations_for
from opcheck.mend.means.proposal import FailingCall, Proposal


def propose(fault: FailingCall) -> Iterator[Proposal]:
    for formulation in formulations_for(fault.call.target) if fault.is_op else ():
        yield Proposal(f"written as {formulation.name}", formulation.function)


def propose_in_float32(fault: FailingCall) -> Iterator[Proposal]:
    """Many runtimes lack float64, in which many formulations compute."""
    for each in propose(fault) if torch.float64 not in fault.call.dtypes else ():
        with contextlib.suppress(Exception):
            args, kwargs = fault.call.bind(fault.example)
            with (mode := _InFloat32()):
                each.function(*args, **kwargs)
            if mode.had_effect:
                yield Proposal(f"{each.done}, all in float32", _in_float32(each.function))


def _in_float32(function: Callable[..., Any]) -> Callable[..., Any]:
    def narrow(*args: Any, **kwargs: Any) -> Any:
        with _InFloat32():
            return function(*args, **kwargs)

    return narrow


class _InFloat32(torch.overrides.TorchFunctionMode):
    had_effect = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def narrow(value: Any) -> Any:
            is_wide = value is torch.float64 or value is torch.Tensor.double
            self.had_effect |= is_wide
            return (
                value if not is_wide else torch.Tensor.float if callable(value) else torch.float32
            )

        return narrow(func)(*map(narrow, args), **{k: narrow(v) for k, v in (kwargs or {}).items()})
