"""The module and the line that PyTorch's exporters leave on a node, if no tool removed them."""

import re

from opcheck.fx import source
from opcheck.onnx_graph.file import Node
from opcheck.results.base import Location

_QUOTED = re.compile(r"'([^']*)'")


def module_of(node: Node) -> str:
    if scopes := _QUOTED.findall(_metadata(node, "pkg.torch.onnx.name_scopes")):
        # The last one is the FX node's own name.
        return str(scopes[-2]) if len(scopes) > 1 else ""
    if not node.name.startswith("/"):
        return ""
    # TorchScript's: /stages.3/stages.3.0/Conv repeats the name of a Sequential in its members.
    parts = node.name.split("/")[1:-1]
    following = [*parts[1:], ""][: len(parts)]
    return ".".join(a for a, b in zip(parts, following, strict=True) if not b.startswith(f"{a}."))


def location_of(node: Node) -> Location | None:
    return source.location_in(_metadata(node, "pkg.torch.onnx.stack_trace"))


def _metadata(node: Node, key: str) -> str:
    return node.raw.metadata_props.get(key, "")
