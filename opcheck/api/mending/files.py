"""``fix(source=...)``: mending a file instead of an export."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from opcheck.api.comparing import report_from_apart, request_for
from opcheck.api.targets import Target
from opcheck.config.options import Options
from opcheck.report import Report
from opcheck.results.base import Location


def mend_file(
    reference: Any,
    args: Any,
    kwargs: dict[str, Any] | None,
    source: Path,
    scratch: Path,
    options: Options,
    name: str,
    origin: Location | None,
) -> Report:
    """Writes the best file that is reached to ``scratch``, and reports on that file."""
    from opcheck.mend.shipped import search

    request = request_for(Target(reference, args, {"kwargs": kwargs}, origin=origin), source)
    return report_from_apart(search.mend_file, replace(request, name=name), options, scratch)
