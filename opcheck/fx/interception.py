"""Standing in for each op that eager PyTorch computes, in a module or in a graph."""

from collections.abc import Callable
from typing import Any

import torch

from opcheck.exporter.private import TorchDispatchMode, schema_of
from opcheck.fx import control_flow, tensors
from opcheck.fx.call import Call


class Intercepted(TorchDispatchMode):
    """Inside it, ``evaluate`` gives each op's output. Its call holds real values, not slots.

    Views compute nothing, and pass by. The ops inside control flow do not.
    """

    supports_higher_order_operators = True

    def __init__(self, evaluate: Callable[[Call], Any]) -> None:
        super().__init__()
        self._evaluate = evaluate

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """``torch.cond`` compiles its branches even in eager mode."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        inputs = tuple(tensors.tensors_in((args, kwargs)))
        call = Call(func, tuple(args), kwargs or {}, inputs, None, None)
        if call.op in control_flow.IMPLEMENTATIONS:
            with self:
                return control_flow.IMPLEMENTATIONS[call.op](*args, **call.kwargs)
        if call.is_control_flow or func.is_view or torch.Tag.inplace_view in func.tags:
            return plainly(call)
        return self._evaluate(call)


def plainly(call: Call) -> Any:
    return call.target(*call.args, **call.kwargs)


def written_by(call: Call) -> list[torch.Tensor]:
    """The arguments that the op changes in place."""
    schema = schema_of(call.target)
    if not schema.is_mutable:
        return []
    named = call.named()
    written = (each for each in schema.arguments if each.alias_info and each.alias_info.is_write)
    return tensors.tensors_in([named[each.name] for each in written])
