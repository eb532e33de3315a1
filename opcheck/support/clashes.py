"""The one check that no output takes the place of an input, or of another output."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from opcheck.support.errors import InputError

_OF_MODELS = (".onnx", ".onnx.data", ".pt2", ".py")


def require_apart(
    reports: Iterable[object] = (), *, models: Iterable[object] = (), inputs: Iterable[object] = ()
) -> None:
    """Raise ``InputError`` if an output would be written over another of these files.

    ``reports`` and ``models`` are written, and ``inputs`` are read. An ONNX file counts with its
    external data. Whatever is no path, such as None or a buffer, is left out.
    """
    written = _paths(reports)
    for path in written:
        # This also guards what only running code names: a target's imports, a script's exports.
        if any(each.name.lower().endswith(_OF_MODELS) for each in (path, _real(path))):
            raise InputError(f"Cannot write a report to {path}: that name is a model's or code's.")
    for path in _paths(models):
        written += [path, path.with_name(f"{path.name}.data")]
    # A device, such as /dev/null, takes any number of outputs.
    written = [path for path in written if os.path.isfile(path) or not os.path.exists(path)]
    read = _paths(inputs)
    if any(map(os.path.exists, written)):
        files = [path for path in read if path.suffix.lower() == ".onnx"]
        read += [data for path in files for data in _external_data(path)]
    for index, path in enumerate(written):
        if source := next((each for each in read if _overlap(path, each)), None):
            raise InputError(f"Cannot write {path}: it would overwrite the input {source}.")
        if any(_overlap(path, other) for other in written[:index]):
            raise InputError(f"Cannot write two outputs to {path}: give each its own name.")


def _paths(given: Iterable[object]) -> list[Path]:
    return [Path(each) for each in given if isinstance(each, str | os.PathLike) and Path(each).name]


def _real(path: Path) -> Path:
    # Unlike Path.resolve, this does not raise on a loop of links.
    return Path(os.path.realpath(path))


def _overlap(one: Path, other: Path) -> bool:
    with contextlib.suppress(OSError):
        return one.samefile(other)
    one, other = _real(one), _real(other)
    return one.is_relative_to(other) or other.is_relative_to(one)


def _external_data(file: Path) -> Iterator[Path]:
    import onnx_ir as ir

    try:
        model = ir.load(file)
    except Exception:
        # Whoever reads the file next says what is wrong with it.
        return
    tensors = [v.const_value for graph in model.graphs() for v in graph.initializers.values()]
    tensors += [each.value for node in model.graph.all_nodes() for each in node.attributes.values()]
    yield from {Path(each.path) for each in tensors if isinstance(each, ir.ExternalTensor)}
