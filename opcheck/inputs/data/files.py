"""Reading inputs from files and folders, one at a time and without running any code in them."""

import contextlib
import functools
import json
import math
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from opcheck.support.errors import InputError, root_cause

_ARRAYS = (".npz", ".npy", ".pt", ".pth")
_PICTURES = (".png", ".jpg", ".jpeg", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm")
_SOUNDS = (".wav", ".flac", ".ogg", ".mp3")
_JSON_LINES = (".jsonl", ".ndjson")
_TEST_DATA = "test_data_set_*"
_PAIRS = (
    *(("question", "context"), ("question", "sentence"), ("query", "passage")),
    *(("text", "text_pair"), ("sentence1", "sentence2"), ("premise", "hypothesis")),
)


@dataclass(frozen=True)
class StoredRow:
    """An input set, or some samples, which are read when they are needed."""

    read: Callable[[], Any]
    name: str = ""
    is_batch: bool = False
    """Whether each place along the first axis is an input of its own."""
    origin: Any = None
    """The data that it is from, where it has been taken out of that."""


@dataclass(frozen=True)
class Raw:
    """What a tokenizer or a processor has yet to make tensors of."""

    texts: Sequence[str] = ()
    """One, or a pair."""
    medium: Path | None = None


class ByNameOrOrder(dict[str, Any]):
    """Arrays whose names may be nobody's choice."""


def rows_in(path: Path, most_at_once: int) -> Iterator[StoredRow]:
    """An array with no more samples than ``most_at_once`` stays in one piece."""
    suffix = path.suffix.lower()
    with reading(path):
        if path.is_dir():
            yield from (
                StoredRow(functools.partial(_read, each), str(each)) for each in listed(path)
            )
        elif not path.exists():
            raise InputError(f"There is no file or folder {path}.")
        elif suffix in (".npz", ".npy"):
            yield from _samples(path, most_at_once)
        elif suffix in (".pt", ".pth"):
            if isinstance(held := _read(path), list):
                yield from (row_of(each, f"{path}[{at}]") for at, each in enumerate(held))
            else:
                yield row_of(held, str(path), is_batch=True)
        elif suffix in (*_PICTURES, *_SOUNDS):
            yield row_of(Raw(medium=path), str(path))
        elif suffix in (".txt", "", *_JSON_LINES):
            yield from _lines(path)
        else:
            raise InputError(
                f"Cannot take inputs from {path}. Give a folder, a .npz, .npy, .pt, .txt or .jsonl"
                " file, or file.py:function."
            )


def row_of(value: Any, name: str = "", is_batch: bool = False) -> StoredRow:
    return StoredRow(lambda: value, name, is_batch)


def listed(folder: Path) -> list[Path]:
    """The input sets in and below it, with 2 before 10."""
    if any(folder.glob("input_*.pb")):
        return [folder]
    found = [each for each in folder.glob(_TEST_DATA) if each.is_dir()] or [
        each
        for each in folder.rglob("*")
        if each.suffix.lower() in (*_ARRAYS, *_PICTURES, *_SOUNDS) and not each.is_dir()
        if not any(part.startswith(".") for part in each.relative_to(folder).parts)
    ]
    if not found:
        raise InputError(
            f"{folder} holds no inputs: no .npz, .npy or .pt file, {_TEST_DATA}, picture or sound."
        )
    return sorted(found, key=_natural)


@contextlib.contextmanager
def reading(what: object) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"Cannot read {what}: {root_cause(error)}") from error


def picture(path: Path) -> Any:
    from PIL import Image, ImageOps

    with Image.open(path) as image:
        return ImageOps.exif_transpose(image).convert("RGB")


def sound(path: Path, rate: int) -> Any:
    import soundfile

    channels, own_rate = soundfile.read(path, dtype="float32", always_2d=True)
    wave, count = channels.mean(1), round(len(channels) * rate / own_rate)
    return wave if rate == own_rate else np.fft.irfft(np.fft.rfft(wave), count) * rate / own_rate


def _natural(path: Path) -> list[Any]:
    parts = re.split("([0-9]+)", path.as_posix())
    return [int(part) if at % 2 else part for at, part in enumerate(parts)]


def _read(path: Path) -> Any:
    suffix = path.suffix.lower()
    if path.is_dir():
        import onnx

        held = [onnx.load_tensor(each) for each in sorted(path.glob("input_*.pb"), key=_natural)]
        arrays = [onnx.numpy_helper.to_array(each) for each in held]
        named = ByNameOrOrder(zip((each.name for each in held), arrays, strict=True))
        return named if len(named) == len(arrays) else tuple(arrays)
    if suffix == ".npy":
        return np.load(path)
    if suffix == ".npz":
        with np.load(path) as archive:
            return _named(dict(archive))
    if suffix not in _ARRAYS:
        return Raw(medium=path)
    try:
        return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:
        raise InputError(
            f"Cannot read {path}: it is corrupt, or holds more than tensors, tuples, lists and"
            " dicts, so that loading it would run code."
        ) from error


def _named(arrays: Mapping[str, Any]) -> Any:
    is_unnamed = all(re.fullmatch(r"arr_\d+", name) for name in arrays)
    return tuple(arrays.values()) if is_unnamed else arrays


def _samples(path: Path, most_at_once: int) -> Iterator[StoredRow]:
    """NumPy would load a whole member of an archive, so the members are read side by side."""
    with contextlib.ExitStack() as stack:
        streams: dict[str, IO[bytes]] = {"arr_0": stack.enter_context(path.open("rb"))}
        if path.suffix.lower() == ".npz":
            archive = stack.enter_context(zipfile.ZipFile(path))
            streams = {each.removesuffix(".npy"): archive.open(each) for each in archive.namelist()}
        headers = {name: _header(stream) for name, stream in streams.items()}
        counts = {shape[0] if shape else 0 for shape, _, _ in headers.values()}
        if any(dtype.hasobject for _, _, dtype in headers.values()):
            raise InputError(f"{path} holds Python objects, so that loading it would run code.")
        if len(counts) != 1 or (count := counts.pop()) <= most_at_once:
            yield row_of(_read(path), str(path), is_batch=not counts)
            return

        def each_of(name: str) -> Iterator[Any]:
            (shape, is_transposed, dtype), stream = headers[name], streams[name]
            if is_transposed:
                yield from np.frombuffer(stream.read(), dtype).reshape(shape, order="F")
            for _ in range(0 if is_transposed else count):
                content = stream.read(math.prod(shape[1:]) * dtype.itemsize)
                yield np.frombuffer(content, dtype).reshape(shape[1:])

        for at, arrays in enumerate(zip(*map(each_of, streams), strict=True)):
            yield row_of(_named(dict(zip(streams, arrays, strict=True))), f"{path}[{at}]")


def _header(stream: IO[bytes]) -> Any:
    npy = np.lib.format
    is_first = npy.read_magic(stream) == (1, 0)
    return (npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0)(stream)


def _lines(path: Path) -> Iterator[StoredRow]:
    is_json = path.suffix.lower() in _JSON_LINES
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as lines:
        for number, line in enumerate(lines, 1):
            name = f"{path}:{number}"
            if re.search("[\0\udc80-\udcff]", line):
                raise InputError(f"{name} is not UTF-8 text. Save the file as UTF-8.")
            if line := line.strip():
                yield StoredRow(
                    functools.partial(_record, line, name) if is_json else _text(line), name
                )


def _text(line: str) -> Callable[[], Raw]:
    return lambda: Raw([line])


def _record(line: str, name: str) -> Any:
    """A text, a pair of texts, or arrays by the names of the inputs."""
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise InputError(f"{name} is not one whole JSON value: {error.msg}.") from None
    if isinstance(record, list) and len(record) == 2 and all(type(each) is str for each in record):
        return Raw(record)
    if not isinstance(record, dict):
        return Raw([record]) if isinstance(record, str) else np.array(record)
    texts = {key.lower(): value for key, value in record.items() if isinstance(value, str)}
    lone = [(key,) for key in ("text", "sentence", "prompt", *(texts if len(texts) == 1 else ()))]
    arrays = {key: value for key, value in record.items() if isinstance(value, list)}
    for keys in () if "input_ids" in arrays else (*_PAIRS, *lone[: 3 if arrays else None]):
        if all(key in texts for key in keys):
            return Raw([texts[key] for key in keys])
    if not arrays:
        raise InputError(f'{name} needs a string under "text", or arrays. It has {list(record)}.')
    return {key: np.array(each) for key, each in record.items() if not isinstance(each, str)}
