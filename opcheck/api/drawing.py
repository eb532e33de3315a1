"""``opcheck.draw``. Torch is imported only to draw one of torch's own objects."""

import os
from typing import TYPE_CHECKING, Any

from opcheck.report import Report
from opcheck.results.records import Run
from opcheck.support.errors import InputError

if TYPE_CHECKING:
    import torch

    from opcheck.reporting.picture.drawing import Drawing, Figure


def draw(
    subject: "Report | Run | torch.onnx.ONNXProgram | torch.export.ExportedProgram | torch.fx.GraphModule",  # noqa: E501
    path: str | os.PathLike[str] | None = None,
    *,
    depth: int | None = None,
    module: str | None = None,
    around: str | None = None,
    radius: int | None = None,
    parameters: bool = False,
) -> "Drawing":
    """Draw an FX graph, with its verdicts if it was checked.

    A large graph is folded by module, and only the way to its failures is open.

    Args:
        subject: A report on one model, one of a report's runs, or one of torch's graphs.
        path: Where to save the picture, as ``.svg``, ``.png``, ``.pdf`` or ``.dot``.
        depth: Fold the modules whose path has this many parts, and open those above.
        module: Draw only this module or subgraph. ``depth`` then counts from there.
        around: Draw only this node, what it reads and what reads it.
        radius: How many steps ``around`` reaches. The default is 2.
        parameters: Also show parameters, buffers and constants.
    """
    from opcheck.reporting.picture.drawing import Drawing
    from opcheck.reporting.picture.selection import Selection

    if path is not None and not isinstance(path, str | os.PathLike):
        raise InputError(f"path must be a file's name, not a {type(path).__name__}.")
    selection = Selection(
        depth=depth, module=module, around=around, radius=radius, parameters=parameters
    )
    drawing = Drawing(_figure(subject), selection)
    if path is not None:
        drawing.save(path)
    return drawing


def _figure(given: Any) -> "Figure":
    from opcheck.reporting.picture.drawing import Figure

    if isinstance(given, Run):
        return Figure.of([given])
    if isinstance(given, Report):
        if len(models := {run.model for run in given.runs}) > 1:
            raise InputError(f"The report has {len(models)} models: draw one of report.runs.")
        return Figure.of(given.runs)

    import torch

    from opcheck.fx.picture_notes import annotated

    if isinstance(given, torch.onnx.ONNXProgram):
        return _figure(getattr(given, "diagnostics", None) or given.exported_program)
    if not isinstance(given, torch.export.ExportedProgram | torch.fx.GraphModule):
        is_module = isinstance(given, torch.nn.Module)
        raise InputError(
            f"Cannot draw a {type(given).__name__}: give a Report, a Run, an ONNXProgram, an"
            " ExportedProgram or a GraphModule."
            + (" Pass a module through opcheck.check or torch.export.export." if is_module else "")
        )
    nodes, notes = annotated(given)
    return Figure(type(given).__name__, nodes, notes=notes)
