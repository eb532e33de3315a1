"""Computing some values of a file with the donor's nodes instead of its own."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import onnx_ir as ir

from opcheck.locate.file.walk import Walk
from opcheck.models.trace import Entry, is_distinctive
from opcheck.onnx_graph import narrow, op_kinds
from opcheck.onnx_graph.editing import Edit
from opcheck.onnx_graph.file import Node, OnnxFile

MARK = "mended"
"""The start of the name of every node that was put in."""


class NoWayIn(Exception):
    """The donor needs an input that the file does not have."""


def targets_after(walk: Walk, nodes: Iterable[Node]) -> set[str]:
    """The nearest values from these nodes on that the donor has in the same shape."""
    found: set[str] = set()
    waiting = [name for node in nodes for name in node.outermost.outputs]
    seen = set(waiting)
    while waiting:
        name = waiting.pop()
        if name in walk.matches and _form(walk, name):
            found.add(name)
            continue
        readers = walk.file.readers.get(name, ())
        following = {
            out for r in readers if r.op_type not in op_kinds.SIZE_QUERIES for out in r.outputs
        }
        waiting += following - seen
        seen |= following
    return found


def grafted(walk: Walk, donor: OnnxFile, targets: Collection[str]) -> Edit:
    """``walk`` lined the file up with the donor. Between two targets, values stay in float32."""
    return _Graft(walk, donor, targets).edit


def _form(walk: Walk, name: str) -> Entry | None:
    entry, shape = walk.matches[name].entry, walk.values[name].shape
    if walk.matches[name].pinned and entry in walk.trace.outputs:
        return entry
    return next((f for f in (entry, *entry.forms) if f.value.shape == shape and f.key), None)


class _Graft:
    def __init__(self, walk: Walk, donor: OnnxFile, targets: Collection[str]) -> None:
        self._walk, self._file, self._donor = walk, walk.file, donor
        self.edit = Edit(walk.file)
        taken = [*self._file.producers, *self._file.stored]
        prefixes = (f"{MARK}{number or ''}_" for number in itertools.count())
        self._prefix = next(p for p in prefixes if not any(name.startswith(p) for name in taken))
        self._entries = {entry.key: entry for entry in walk.trace.entries}
        self._provided: dict[str, str] = {}
        ordered = sorted(targets, key=self._position)
        self._replaced_from = {walk.matches[n].entry.root: self._position(n) for n in ordered[::-1]}
        self._offers: dict[Entry, list[str]] = defaultdict(list)
        for name, match in walk.matches.items():
            self._offers[match.entry.root].append(name)
        for name in ordered:
            form = _form(walk, name)
            assert form is not None
            self._replace(name, self._provide(str(form.key), self._position(name)), form)
        self.edit.take_definitions(donor.model)

    def _position(self, name: str) -> int:
        return self._file.producers[name].index if name in self._file.producers else -1

    def _replace(self, name: str, source: str, form: Entry) -> None:
        like = self._walk.values[name]
        self.edit.disown(name)
        if grid := self._grid(name):
            self._add("QuantizeLinear", [source, grid.scale_name, grid.zero_name], name)
        elif like.dtype != form.value.dtype:
            self._add("Cast", [source], name, to=ir.DataType.from_numpy(like.dtype))
        else:
            self.edit.alias(name, source)

    def _provide(self, wanted: str, before: int) -> str:
        """The name under which the new graph has this value of the donor."""
        donor = self._donor

        def is_missing(name: str) -> bool:
            if name not in self._provided and (own := self._own(name, before)):
                self._provided[name] = own
            return name not in self._provided

        for node in donor.behind([wanted], is_missing) if is_missing(wanted) else ():
            self._copy(node)
        self._copy_stored(wanted)
        return self._provided[wanted]

    def _own(self, wanted: str, before: int) -> str:
        """A value of the file that is this one of the donor's, in the donor's type."""
        walk, entry = self._walk, self._entries.get(wanted)
        if entry is None:
            return ""
        last = min(before, self._replaced_from.get(entry.root, before))
        offers = [
            name
            for name in self._offers.get(entry.root, ())
            if self._position(name) < last and name not in walk.beyond
            if walk.values[name].shape == entry.value.shape
            if walk.matches[name].lineage.reach == entry.reach
            if self._position(name) < 0 or is_distinctive(entry.value)
        ]
        if not offers:
            return ""
        name = min(offers, key=self._position)
        if grid := self._grid(name):
            return self._add("DequantizeLinear", [name, grid.scale_name, grid.zero_name])
        if walk.values[name].dtype != entry.value.dtype:
            return self._add("Cast", [name], to=ir.DataType.from_numpy(entry.value.dtype))
        return name

    def _grid(self, name: str) -> narrow.Grid | None:
        is_byte = self._walk.values[name].dtype in (np.int8, np.uint8)
        stands_for_real = self._walk.matches[name].entry.value.dtype.kind == "f"
        return narrow.grid_of(self._file, name) if is_byte and stands_for_real else None

    def _copy(self, node: Node) -> None:
        for name in node.inputs:
            self._copy_stored(name)
        copy = self.edit.copy(
            node.raw, self._provided.__getitem__, lambda name: self._prefix + name, self._prefix
        )
        copy.name = self._prefix + node.name
        for name in node.outputs:
            self._provided.setdefault(name, self._prefix + name)

    def _copy_stored(self, name: str) -> None:
        if name not in self._provided:
            if name not in self._donor.stored:
                raise NoWayIn(name)
            self._provided[name] = self._prefix + name
            self.edit.store(self._prefix + name, self._donor.stored[name])

    def _add(self, op_type: str, inputs: list[str], output: str = "", **attributes: Any) -> str:
        name = f"{self._prefix}{op_type}_{len(self.edit.nodes)}_"
        self.edit.add(op_type, inputs, [output or name], name, **attributes)
        return output or name
