"""``check``, ``compare`` and ``fix``: each makes a target of its arguments, and launches it."""

import os
from typing import Any

from opcheck.api.launch import check_target, require_good_input
from opcheck.api.mending.fix_session import fix_target
from opcheck.api.targets import Target, target_of
from opcheck.baselines.known_failures import suppressed
from opcheck.config import project
from opcheck.config.options import Options, require_options
from opcheck.report import Report
from opcheck.support.errors import InputError


def check(
    model: Any,
    args: Any = (),
    *,
    kwargs: dict[str, Any] | None = None,
    options: Options | None = None,
    **export_kwargs: Any,
) -> Report:
    """Export a module or an ``ExportedProgram``, or take an ``ONNXProgram``, and check it.

    Given the path of an ONNX file, it holds the runtime against plain ONNX Runtime on that file.
    A failed export is a result, not an exception. Nothing is written until ``Report.save``.
    """
    target = target_of(model, args, {"kwargs": kwargs, **export_kwargs})
    return check_with_settings(target, options, project.nearest())


def compare(
    reference: Any,
    args: Any,
    f: str | os.PathLike[str],
    kwargs: dict[str, Any] | None = None,
    options: Options | None = None,
) -> Report:
    """Check the ONNX file ``f``, whatever made it, and name the nodes at fault.

    The reference is a module, an ``ExportedProgram`` or the path of another ONNX file. For the
    last two, ``args`` may be empty. Nothing is written until ``Report.save``.
    """
    target = target_of(reference, args, {"kwargs": kwargs}).against(f)
    return require_good_input(check_with_settings(target, options, project.nearest()))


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
    target = target_of(model, args, {"kwargs": kwargs, **export_kwargs})
    return suppressed(fix_target(target, f, chosen, own, source), own)


def register_container(kind: type) -> None:
    """Let objects of this class, such as a cache, go into and come out of an export.

    The file gets an input or an output for each tensor in such an object, however deep it lies.
    All else in it becomes a constant. In ``dynamic_shapes``, its entry is a list with an item for
    each of those tensors.
    """
    from opcheck.fx import containers

    if not isinstance(kind, type):
        raise InputError(f"register_container takes a class, not a {type(kind).__name__} object.")
    containers.register(kind)


def check_with_settings(target: Target, options: Options | None, own: project.Settings) -> Report:
    return suppressed(check_target(target, own.options(require_options(options))), own)
