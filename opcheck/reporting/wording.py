"""Small phrases that pictures and pages share."""

from pathlib import PurePath

from opcheck.results.base import Location
from opcheck.results.records import ValueInfo


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def shortened(text: str, longest: int) -> str:
    return text if len(text) <= longest else text[: longest - 1] + "…"


def short_path(path: str, root: str = "") -> str:
    """From the working directory or from the installed package, where it lies in one."""
    pure = PurePath(path)
    for index, part in enumerate(pure.parts):
        if part in ("site-packages", "dist-packages"):
            return "/".join(pure.parts[index + 1 :])
    return pure.relative_to(root).as_posix() if root and pure.is_relative_to(root) else path


def file_and_line(location: Location) -> str:
    return f"{PurePath(location.path).name}:{location.line}"


def with_stride(value: ValueInfo) -> str:
    stride = ", ".join(map(str, value.stride))
    return f"{value} stride ({stride})" if stride else str(value)
