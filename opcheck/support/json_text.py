"""JSON that can hold a file name that is not UTF-8, which msgspec's own cannot."""

import json
from typing import Any

import msgspec


def encode(value: Any) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:
        return json.dumps(msgspec.to_builtins(value), separators=(",", ":")).encode()


def decode(text: bytes | str, kind: Any) -> Any:
    return msgspec.convert(json.loads(text), kind)
