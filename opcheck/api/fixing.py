"""``opcheck.fix``"""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from opcheck.api import checking
from opcheck.api.mending import fix_session, install
from opcheck.api.mending.files import mend_file
from opcheck.api.targets import Target
from opcheck.baselines.known_failures import suppressed
from opcheck.config import project
from opcheck.config.options import Options, require_options
from opcheck.report import Report
from opcheck.support.errors import InputError


def fix(
    model: Any,
    args: Any,
    f: str | os.PathLike[str],
    kwargs: dict[str, Any] | None = None,
    options: Options | None = None,
    source: str | os.PathLike[str] | None = None,
    **export_kwargs: Any,
) -> Report:
    """Export the model to ``f``, mending what is wrong, and report on that very file.

    With ``source``, that ONNX file is mended instead of an export. Unless the report is ``ok``,
    nothing is written, or, with ``Options.keep_partial_fix``, nothing is overwritten.
    """
    own = project.nearest()
    chosen = own.options(require_options(options))
    target = Target(model, args, {"kwargs": kwargs, **export_kwargs})
    return suppressed(fix_target(target, f, chosen, own, source), own)


def fix_target(
    target: Target, f: Any, options: Options, own: project.Settings, source: Any = None
) -> Report:
    destination = fix_session.destination_of(f, source, target.model)
    with install.scratch_beside(destination) as scratch:
        if source is None:
            if isinstance(target.model, str | os.PathLike):
                raise InputError(
                    f"{target.model} is only the reference. Name the file to mend with"
                    " --from FILE.onnx, or source= in Python."
                )
            target = replace(target, export_kwargs={**target.export_kwargs, "f": f})
            target = checking.completed(checking.usable(target))
            report, file = fix_session.mended(target, options, scratch / destination.name)
        else:
            file = scratch / destination.name
            arguments = target.model, target.args, target.export_kwargs.get("kwargs")
            options, name = fix_session.with_example(options), Path(f).stem
            report = mend_file(*arguments, Path(source), file, options, name, target.origin)
        checking.require_good_input(report)
        file = file if file and file.is_file() else None
        return fix_session.delivered(report, file, Path(f), options, own)
