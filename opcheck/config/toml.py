"""Reading TOML into typed tables, with errors that name the file, the key and the fix."""

import contextlib
import dataclasses
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct, inspect

from opcheck.config.options import Options
from opcheck.support.errors import InputError, unknown
from opcheck.support.files import read_within

_MOST_MEGABYTES = 1
# tomllib's memory grows with the square of a key's parts.
_MOST_KEY_PARTS = 32
_KEY_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
_LONG_KEY = re.compile(
    rf"(?:^|[\[{{,])(?:[ \t]*+{_KEY_PART}[ \t]*+\.){{{_MOST_KEY_PARTS}}}", re.MULTILINE
)


class Table(Struct, frozen=True, kw_only=True, rename="kebab"):
    """A TOML table, whose keys have hyphens."""


class Tolerances(Table, frozen=True, kw_only=True):
    """An entry of a table of tolerances."""

    rtol: float
    atol: float


class OptionTable(Table, frozen=True, kw_only=True):
    """The fields of ``Options`` that a file can set."""

    probes: tuple[str, ...] | None = None
    seed: int | None = None
    rtol: float | None = None
    atol: float | None = None
    runtime: str | None = None
    providers: tuple[str, ...] | None = None
    runtime_options: dict[str, str] | None = None
    timeout: float | None = None
    memory_limit_gb: float | None = None
    fail_on: str | None = None
    min_coverage: float | None = None
    reproductions: bool | None = None
    min_snr_db: float | None = None
    min_agreement: float | None = None
    fix_timeout: float | None = None
    steps: int | None = None
    op_tolerances: dict[str, Tolerances] = {}
    module_tolerances: dict[str, Tolerances] = {}

    def over(self, base: Options) -> Options:
        given = {name: getattr(self, name) for name in OptionTable.__struct_fields__}
        for name in ("op_tolerances", "module_tolerances"):
            pairs = {pattern: (each.rtol, each.atol) for pattern, each in given[name].items()}
            given[name] = {**getattr(base, name), **pairs}
        return dataclasses.replace(base, **{k: v for k, v in given.items() if v is not None})


T = TypeVar("T", bound=Table)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        text = read_within(path, _MOST_MEGABYTES).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text, which TOML requires. Save it so.") from error
    if _LONG_KEY.search(text):
        raise InputError(f"{path} has a key that passes the limit of {_MOST_KEY_PARTS} parts.")
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is truncated or not TOML: {error}.") from error


@contextlib.contextmanager
def blaming(where: object) -> Iterator[None]:
    """Put the file, or the entry, in front of the message of a mistake in it."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from error


def typed(data: Any, kind: type[T]) -> T:
    _require_known_keys(data, inspect.type_info(kind))
    try:
        return msgspec.convert(data, kind)
    except msgspec.ValidationError as error:
        text = str(error).replace("`$.", "`").replace(" | null", "").replace("`object`", "`table`")
        raise InputError(f"{text.replace('Object missing', 'A table lacks the')}.") from error


def _require_known_keys(data: Any, shape: inspect.Type) -> None:
    if isinstance(shape, inspect.StructType) and isinstance(data, dict):
        fields = {field.encode_name: field.type for field in shape.fields}
        for key, value in data.items():
            if key not in fields:
                raise unknown("key", key, fields)
            with blaming(key):
                _require_known_keys(value, fields[key])
    elif isinstance(shape, inspect.DictType) and isinstance(data, dict):
        for key, value in data.items():
            with blaming(f"{key!r} (a name with dots needs quotes)" if _nests(value) else key):
                _require_known_keys(value, shape.value_type)
    elif isinstance(shape, inspect.VarTupleType) and isinstance(data, list):
        for number, item in enumerate(data, 1):
            with blaming(f"entry {number}"):
                _require_known_keys(item, shape.item_type)


def _nests(value: Any) -> bool:
    return isinstance(value, dict) and any(isinstance(item, dict) for item in value.values())
