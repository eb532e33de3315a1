"""A list that a module returns, where its file has one sequence in place of many outputs."""

from typing import Any

import torch

from opcheck.onnx_graph import containers
from opcheck.onnx_graph.file import OnnxFile


def pack_lists(model: Any, file: OnnxFile) -> None:
    """From now on, each list of tensors is one output. Only in a process of opcheck's own."""
    takes_hooks = isinstance(model, torch.nn.Module) and not isinstance(
        model, torch.jit.ScriptModule
    )
    if not takes_hooks or not any(map(containers.is_sequence, file.outputs)):
        return

    def packed(value: Any, is_whole: bool) -> Any:
        if type(value) is dict:
            return {key: packed(each, False) for key, each in value.items()}
        if type(value) not in (list, tuple):
            return value
        is_one = len(file.outputs) == 1 if is_whole else isinstance(value, list)
        if is_one and all(isinstance(each, torch.Tensor) for each in value):
            return containers.packed(value, torch)
        return tuple(packed(each, False) for each in value)

    model.register_forward_hook(lambda module, args, returned: packed(returned, True))
