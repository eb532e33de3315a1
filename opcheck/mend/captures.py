"""Other ways to capture a module, for when the captured graph is not what the module computes."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from opcheck.exporter.private import pytree

_QUESTIONS = (
    (torch.onnx, "is_in_onnx_export"),
    (torch.compiler, "is_exporting"),
    (torch.compiler, "is_compiling"),
    (torch._dynamo, "is_compiling"),
)
_TORCH = os.path.dirname(torch.__file__) + os.sep


@contextlib.contextmanager
def unaware(count: int) -> Iterator[None]:
    """Tells the model's code, but not torch's own, "no" to the first so many ways of asking."""

    def denying(ask: Callable[[], bool]) -> Callable[[], bool]:
        return lambda: sys._getframe(1).f_code.co_filename.startswith(_TORCH) and ask()

    with contextlib.ExitStack() as stack:
        for owner, name in _QUESTIONS[:count]:
            stack.enter_context(mock.patch.object(owner, name, denying(getattr(owner, name))))
        yield


UNAWARE: dict[int, str] = {
    1: "captured with torch.onnx.is_in_onnx_export() false, as in a normal run",
    len(_QUESTIONS): "captured without telling the model that it is being exported or compiled",
}


def separated(arguments: Any) -> Any:
    """A tensor that is passed twice would be captured as one input."""
    seen: set[int] = set()

    def own(tensor: torch.Tensor) -> torch.Tensor:
        is_repeat = id(tensor) in seen
        seen.add(id(tensor))
        return tensor.clone() if is_repeat else tensor

    return pytree.tree_map_only(torch.Tensor, own, arguments)
