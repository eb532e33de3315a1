"""The user's source round a location. A log may be anyone's, and the file may have changed."""

import linecache
import os

from opcheck.results.base import Location


def lines_of(location: Location) -> list[str]:
    """The file's lines, if it is here and still has the recorded one in its place."""
    if not (location.code and location.path.endswith(".py") and os.path.isfile(location.path)):
        return []
    linecache.checkcache(location.path)
    lines = linecache.getlines(location.path)
    has_it = 0 < location.line <= len(lines) and lines[location.line - 1].strip() == location.code
    return lines if has_it else []
