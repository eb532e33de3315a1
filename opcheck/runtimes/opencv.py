"""OpenCV's DNN module."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from opcheck.runtimes import standalone
from opcheck.runtimes.protocol import (
    THREADS,
    Array,
    Description,
    MissingKernelError,
    Optimization,
    Session,
)
from opcheck.support.errors import InputError

_PLAIN = """\
def infer(path, feeds):
    import cv2

    net = cv2.dnn.readNetFromONNX(path)
    for name, array in feeds.items():
        net.setInput(array, name)
    return net.forward(net.getUnconnectedOutLayersNames())
"""
_NOISE = re.compile(r"OpenCV\(.*?\) \S+:\d+: error: \(-?\d+:.*?\) |\n>|in function '.*?'")
_MISSING = re.compile(r"Unsupported operations|Can't create layer")
# Field numbers in onnx.proto, and its element types. Another environment has no onnx package.
_GRAPH, _OUTPUT, _NAME, _ELEMENT_TYPE, _SHAPE, _DIM = 7, 12, 1, (2, 1, 1), (2, 1, 2), 1
_DTYPES = {2: "u1", 3: "i1", 6: "i4", 7: "i8", 9: "?", 10: "f2", 11: "f8"}


class OpenCv:
    def __init__(self, options: Mapping[str, str]) -> None:
        if options:
            raise InputError(f"The runtime opencv takes only python, but got {sorted(options)}.")
        if threads := int(os.environ.get(THREADS, 0)):
            cv2.setNumThreads(threads)

    def describe(self) -> Description:
        code = standalone.reproduction(_PLAIN)
        return Description(
            versions={"opencv": cv2.__version__},
            reproduction_code={"none": code, "default": code},
            plain_code={"none": _PLAIN, "default": _PLAIN},
            needs_finished_graphs=True,
        )

    def load(self, model: bytes | str, optimization: Optimization) -> Session:
        content = model if isinstance(model, bytes) else Path(model).read_bytes()
        declared = [bytes(each) for each in _fields(memoryview(content), _GRAPH, _OUTPUT)]
        names = [bytes(next(_fields(each, _NAME))).decode() for each in declared]
        source: Any = np.frombuffer(model, np.uint8) if isinstance(model, bytes) else model
        try:
            net = cv2.dnn.readNetFromONNX(source)
        except cv2.error as error:
            raise _failure(error) from None

        def run(feeds: Mapping[str, Array]) -> list[Array]:
            try:
                for name, array in feeds.items():
                    net.setInput(array, name)
                outputs = net.forward(names)
            except cv2.error as error:
                raise _failure(error) from None
            if lacking := [n for n, got in zip(names, outputs, strict=True) if got is None]:
                raise RuntimeError(f"OpenCV gives nothing for the output {lacking[0]}")
            return [_as_declared(*pair) for pair in zip(outputs, declared, strict=True)]

        return run


def _failure(error: Exception) -> Exception:
    text = " ".join(_NOISE.sub("", str(error)).split())
    return MissingKernelError(f"OpenCV: {text}") if _MISSING.search(text) else RuntimeError(text)


def _as_declared(array: Array, declared: bytes) -> Array:
    """OpenCV gives a matrix the rank and the type that suit it. No value is lost by that."""
    ranks = [len(list(_fields(shape, _DIM))) for shape in _fields(declared, *_SHAPE)]
    if ranks in ([0], [1]) and array.ndim in (1, 2) and array.size == max(array.shape):
        array = array.reshape(() if ranks == [0] and array.size == 1 else -1)
    dtype = _DTYPES.get(next(_fields(declared, *_ELEMENT_TYPE), 0), array.dtype)
    return (
        array.astype(dtype)
        if np.array_equal(array.astype(dtype), array) or dtype == "f2"
        else array
    )


def _fields(message: Any, number: int, *deeper: int) -> Iterator[Any]:
    """The values at a path of field numbers in a serialized protobuf message."""
    at = 0

    def varint() -> int:
        nonlocal at
        start = at
        while message[at] & 0x80:
            at += 1
        at += 1
        return sum((byte & 0x7F) << 7 * place for place, byte in enumerate(message[start:at]))

    while at < len(message):
        field, wire = divmod(varint(), 8)
        value: Any = {1: 8, 5: 4}.get(wire) or varint()
        if wire:
            value, at = message[at : at + value], at + value
        if field == number:
            yield from _fields(value, *deeper) if deeper else [value]
