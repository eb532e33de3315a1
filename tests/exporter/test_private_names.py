"""A new torch release moves private names, and then only ``exporter/`` may have to change."""

import ast
import re

import pytest
import torch

from opcheck.exporter.private import pytree
from tests.support import PROJECT

# These are in torch's manual, or are the names of ops.
PUBLIC = ("torch._check", "torch.ops.", "aten.")
HOLDERS = (torch.ones(1), torch.ops.aten.sin.default, torch.nn.Module(), pytree)
PRIVATE_PATH = re.compile(r"torch(\.\w+)*\._[a-zA-Z]")


def private_names(source):
    for node in ast.walk(ast.parse(source)):
        names = []
        if isinstance(node, ast.Import):
            names = [each.name for each in node.names]
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{each.name}" for each in node.names]
        elif isinstance(node, ast.Attribute) and re.match("_[a-zA-Z]", node.attr):
            name = ast.unparse(node)
            is_own = name.startswith(PUBLIC) or name == f"self.{node.attr}"
            is_torchs = any(hasattr(holder, node.attr) for holder in HOLDERS)
            if not is_own and (is_torchs or name.startswith("torch.")):
                yield name
        yield from filter(PRIVATE_PATH.match, names)


def test_private_names_of_torch_stand_in_the_exporter_package_alone():
    files = (PROJECT / "opcheck").rglob("*.py")
    found = [
        f"{file.relative_to(PROJECT)}: {name}"
        for file in files
        # A patch brings a copy of ``exportable``, which therefore imports nothing of opcheck's.
        if file.parent.name not in ("exporter", "exportable")
        for name in private_names(file.read_text(encoding="utf-8"))
    ]
    assert found == [], "Move these to opcheck/exporter/private.py."


@pytest.mark.parametrize(
    "source",
    ["import torch._dynamo", "from torch.utils import _pytree", "torch._C.x", "self.op._schema"],
)
def test_each_way_to_a_private_name_is_seen(source):
    assert len(list(private_names(source))) == 1
