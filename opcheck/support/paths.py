"""Paths as a log holds them. They may be another system's, and need not be UTF-8."""

import re
from pathlib import PurePath, PurePosixPath, PureWindowsPath
from urllib.parse import quote, unquote, urlsplit

_OF_WINDOWS = re.compile(r"[A-Za-z]:[\\/]|\\\\")


def pure(name: str) -> PurePath:
    """An absolute path keeps the rules of the system that it comes from."""
    if _OF_WINDOWS.match(name):
        return PureWindowsPath(name)
    return PurePosixPath(name) if name.startswith("/") else PurePath(name)


def inside(name: str, root: str) -> str | None:
    """The path from the root, with forward slashes, if it lies there."""
    path, top = pure(name), pure(root)
    is_inside = root and path.anchor == top.anchor and path.is_relative_to(top)
    return path.relative_to(top).as_posix() if is_inside else None


def short_path(name: str, root: str = "") -> str:
    """From the installed package or from the root, where it lies in one."""
    _, installed, rest = name.replace("\\", "/").rpartition("-packages/")
    return rest if installed else inside(name, root) or name


def to_uri(name: str) -> str:
    path = pure(name)
    text = path.as_posix()
    if not path.is_absolute():
        return quote(text, errors="surrogateescape")
    start = "" if text.startswith("//") else "//" if text.startswith("/") else "///"
    return f"file:{start}{quote(text, safe='/:', errors='surrogateescape')}"


def from_uri(uri: str, root: str = "") -> str:
    if not uri.startswith("file:"):
        return str(pure(root) / unquote(uri, errors="surrogateescape"))
    parts = urlsplit(uri)
    name = unquote(parts.path, errors="surrogateescape")
    if parts.netloc not in ("", "localhost"):
        return str(PureWindowsPath(f"//{parts.netloc}{name}"))
    return str(pure(name[1:] if _OF_WINDOWS.match(name, 1) else name))
