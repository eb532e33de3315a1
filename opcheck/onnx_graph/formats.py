"""Which IR version, opset and layout of weights a runtime reads, found by trying a tiny model.

A runtime that refuses a file for one of these would refuse each of its nodes too. So the nodes
are put in a format that it reads, and the file's own format is reported once.
"""

import contextlib
import uuid
import weakref
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from opcheck.onnx_graph import rewriting, storage
from opcheck.onnx_graph.building import GraphBuilder
from opcheck.runtimes.protocol import RuntimeFailure
from opcheck.runtimes.worker.client import Worker

Obstacle = tuple[str, str]
"""What the file has, and what the runtime takes instead, in words."""
EXTERNAL_DATA = "has external data", "the runtime needs the weights inside the file"
OLDEST_WORTH_TRYING = 13
"""Before this opset, too many ops mean something else."""
_HIGHEST_VERSION = 99
_TRIAL_SECONDS = 60.0
_WEIGHTS = np.arange(512, dtype=np.float32).reshape(2, -1)


@dataclass(frozen=True)
class Format:
    ir_version: int
    opset: int
    external_data: bool = False

    @staticmethod
    def of(model: ir.Model) -> "Format":
        opset = model.opset_imports.get("", 0)
        return Format(model.ir_version, opset, bool(storage.data_files(model)))


_OLDEST = Format(4, 9)
_known: weakref.WeakKeyDictionary[Worker, dict[Format, bool]] = weakref.WeakKeyDictionary()


def nearest(wanted: Format, worker: Worker) -> Format:
    """The newest format, up to the wanted one, that the worker's runtime reads."""
    old = Format(min(wanted.ir_version, _OLDEST.ir_version), _OLDEST.opset)
    if wanted.opset < old.opset or _reads(wanted, worker) or not _reads(old, worker):
        return wanted
    versions = range(min(wanted.ir_version, _HIGHEST_VERSION), old.ir_version - 1, -1)
    version = next(each for each in versions if _reads(replace(old, ir_version=each), worker))
    opsets = range(min(wanted.opset, _HIGHEST_VERSION), old.opset - 1, -1)
    found = next(Format(version, each) for each in opsets if _reads(Format(version, each), worker))
    outside = replace(found, external_data=True)
    return outside if wanted.external_data and _reads(outside, worker) else found


def readable_copy(path: Path, own: Format, worker: Worker) -> tuple[Path, list[Obstacle]]:
    """The file itself if the runtime reads it. Whoever runs a copy must report the obstacles."""
    if (readable := nearest(own, worker)) == own:
        return path, []
    found = [
        (f"has {name} {have}", f"the runtime reads up to {most}")
        for name, have, most in (
            ("IR version", own.ir_version, readable.ir_version),
            ("opset", own.opset, readable.opset),
        )
        if have > most
    ]
    found += [EXTERNAL_DATA] * (readable.external_data < own.external_data)
    model = storage.load(path)
    try:
        model = converted(model, readable)
    except rewriting.NoOlderForm:  # Then the copy is refused too, and its nodes say why.
        model.ir_version = readable.ir_version
    storage.save(model, copy := worker.folder / f"{uuid.uuid4().hex}.onnx", readable.external_data)
    return copy, found


def converted(
    model: ir.Model, wanted: Format, otherwise: rewriting.OlderForm | None = None
) -> ir.Model:
    """A copy, which shares the weights. Raises ``NoOlderForm``."""
    copy = model.clone()
    copy.ir_version = wanted.ir_version
    if wanted.opset < copy.opset_imports.get("", 0):
        rewriting.lower_opset(copy, wanted.opset, otherwise)
    return copy


def as_piece(model: ir.Model, worker: Worker) -> ir.Model:
    """Some nodes, in a format that the runtime reads. An op that needs a newer one is refused."""
    if worker.describe().needs_finished_graphs:
        with contextlib.suppress(Exception):  # What is no valid ONNX is for the runtime to refuse.
            model = rewriting.folded(model.clone())
    own = replace(Format.of(model), external_data=False)
    if (readable := nearest(own, worker)) == own:
        return model
    try:
        return converted(model, readable)
    except rewriting.NoOlderForm as error:
        raise RuntimeFailure("missing-kernel", f"{error}, the last that it reads") from None


def as_bytes(piece: bytes, worker: Worker) -> bytes:
    """``as_piece``, for a serialized one."""
    proto = onnx.load_from_string(piece)
    opset = max((each.version for each in proto.opset_import if not each.domain), default=0)
    own = Format(proto.ir_version, opset)
    if nearest(own, worker) == own and not worker.describe().needs_finished_graphs:
        return piece
    return storage.serialized(as_piece(ir.serde.deserialize_model(proto), worker))


def _reads(tried: Format, worker: Worker) -> bool:
    known = _known.setdefault(worker, {})
    if tried not in known:
        built = GraphBuilder()
        built.add("Add", ["x", "w"], ["y"])
        built.store("w", ir.tensor(_WEIGHTS))
        for name in "xy":
            built.declare(name, ir.DataType.FLOAT, _WEIGHTS.shape)
        like = ir.Graph([], [], nodes=[], opset_imports={"": tried.opset})
        model = built.model(ir.Model(like, ir_version=max(tried.ir_version, 4)), "x", "y")
        path = worker.folder / f"format_{len(known)}.onnx"
        storage.save(model, path, external=tried.external_data)
        try:
            # From bytes where it can be, since a path takes the place of the whole model's session.
            source = str(path) if tried.external_data else path.read_bytes()
            got = worker.run(source, {"x": _WEIGHTS}, timeout=_TRIAL_SECONDS)
            known[tried] = np.allclose(got[0], 2 * _WEIGHTS, rtol=0.1)
        except RuntimeFailure:
            known[tried] = False
    return known[tried]
