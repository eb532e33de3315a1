"""Checked cures that are one argument of the export, as edits of the line that calls it."""

import ast

from msgspec.structs import replace

from opcheck.report import Report
from opcheck.results.cures import Cure
from opcheck.results.records import Finding, Result

_ARGUMENTS = {"optimize=False": "optimize", "dynamo=False": "dynamo"}
_EXPORTS = ("opcheck.export", "torch.onnx.export")


def with_line_edits(report: Report) -> Report:
    """An editor offers them as quick fixes. This must run inside the user's call."""
    from opcheck.fx.source import live_stack

    if (call := next(iter(live_stack()), None)) is None:
        return report

    def cure(found: Cure) -> Cure:
        new_code = found.change in _ARGUMENTS and edited(call.code, found.change)
        return replace(found, line=call, new_code=new_code) if new_code else found

    def finding(found: Finding) -> Finding:
        more = [Cure(change=found.workaround)] if found.workaround in _ARGUMENTS else []
        return replace(found, cures=tuple(map(cure, (*found.cures, *more))))

    def result(found: Result) -> Result:
        return replace(found, findings=tuple(map(finding, found.findings)))

    runs = (replace(run, results=tuple(map(result, run.results))) for run in report.runs)
    return Report(tuple(runs), report.attachments)


def edited(code: str, argument: str) -> str:
    """The line with that argument, or nothing unless it plainly holds one whole export call."""
    try:
        nodes = list(ast.walk(ast.parse(code)))
        [call] = [n for n in nodes if isinstance(n, ast.Call) and ast.unparse(n.func) in _EXPORTS]
    except (SyntaxError, ValueError):
        return ""
    keywords = {keyword.arg: keyword for keyword in call.keywords}
    if None in keywords or not (call.args or keywords):
        return ""
    # A TorchScript export returns nothing, and so needs a file.
    is_statement = any(isinstance(n, ast.Expr) and n.value is call for n in nodes)
    if argument == "dynamo=False" and not (is_statement and (call.args[2:] or "f" in keywords)):
        return ""
    # The tree's offsets count bytes.
    line = code.encode()
    if old := keywords.get(_ARGUMENTS[argument]):
        return f"{line[: old.col_offset].decode()}{argument}{line[old.end_col_offset :].decode()}"
    end = (call.end_col_offset or 0) - 1
    return f"{line[:end].decode().rstrip(', ')}, {argument}{line[end:].decode()}"
