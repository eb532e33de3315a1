"""What the user sees of a rewrite: a change with its diff, and a patch."""

import ast
import difflib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from opcheck.mend.changes import WHOLE_MODEL
from opcheck.mend.rewrites import exportable
from opcheck.mend.rewrites.sources import ModuleSource, changed_lines
from opcheck.mend.rewrites.text import RUNTIME, end_of, start_of
from opcheck.results.mending import Change, SourceEdit

# An editor's quick fix can add no files, and so takes opcheck's own copy.
_IMPORT = f"from {__package__} import {RUNTIME}\n"


def changes_of(
    sources: Sequence[ModuleSource], assumptions: Iterable[tuple[str, int, str]]
) -> Iterator[Change]:
    """One for each function. An assumption goes with the nearest rewrite above its line."""
    stated: dict[ModuleSource, list[str]] = {source: [] for source in sources}
    for path, line, what in assumptions:
        places = {source: source.done[0][1] for source in sources}
        nearest = min(places, key=lambda s: (places[s].path != path, abs(places[s].line - line)))
        stated[nearest].append(f"{os.path.basename(path)}:{line} {what}")
    for source in sources:
        done = "; ".join(dict.fromkeys(what for what, _ in source.done))
        assumed = f". It assumes that {', and that '.join(stated[source])}" * bool(stated[source])
        old, new = _lines(source.original), _lines(source.text)
        yield Change(
            op=WHOLE_MODEL,
            done=f"Rewritten in {source.name}: {done}{assumed}",
            location=source.done[0][1],
            snippet="".join(list(difflib.unified_diff(old, new, n=1))[2:]).rstrip(),
            edits=tuple(_edits(source, old, new)),
        )


def _edits(source: ModuleSource, old: list[str], new: list[str]) -> Iterator[SourceEdit]:
    if f"{RUNTIME}." in source.text and not re.search(rf"import {RUNTIME}\b", source.original):
        yield SourceEdit(source.path, _line_for_import(source.original), "", _IMPORT)
    for _, start, end, first, last in changed_lines(old, new):
        yield SourceEdit(source.path, start + 1, "".join(old[start:end]), "".join(new[first:last]))


def _line_for_import(text: str) -> int:
    """After the docstring and the imports at the top."""
    line = 0
    for statement in ast.parse(text).body:
        is_text = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
        if not (is_text or isinstance(statement, ast.Import | ast.ImportFrom)):
            return line or start_of(statement)[0]
        line = end_of(statement)[0] + 1
    return line


def patch_of(changes: Sequence[Change]) -> bytes:
    """For ``patch -p1``. Empty if there are no edits, or a file is not what was rewritten."""
    edits = sorted({e for change in changes for e in change.edits}, key=lambda e: (e.line, e.code))
    files: dict[Path, tuple[list[str], list[str]]] = {}
    for path in dict.fromkeys(edit.path for change in changes for edit in change.edits):
        if not os.path.isfile(path):
            return b""
        old = _lines(Path(path).read_bytes().decode(errors="surrogateescape"))
        if (new := _edited(old, [edit for edit in edits if edit.path == path])) is None:
            return b""
        files[Path(path).absolute()] = old, new
    if any(edit.new_code == _IMPORT for edit in edits):
        first = min(files, key=lambda path: "-packages" in str(path))
        home = next(folder for folder in first.parents if not (folder / "__init__.py").exists())
        for part in sorted(Path(exportable.__file__).parent.glob("*.py")):
            files[home / RUNTIME / part.name] = [], _lines(part.read_text(encoding="utf-8"))
    return _as_patch(files).encode(errors="surrogateescape") if files else b""


def _edited(old: list[str], edits: Sequence[SourceEdit]) -> list[str] | None:
    new, ending = list(old), "\r\n" if old[0].endswith("\r\n") else "\n"
    for edit in reversed(edits):
        place = slice(edit.line - 1, edit.line - 1 + len(replaced := _lines(edit.code)))
        if [line.strip() for line in old[place]] != [line.strip() for line in replaced]:
            return None
        code = f"import {RUNTIME}\n" if edit.new_code == _IMPORT else edit.new_code
        new[place] = _lines(code.replace("\n", ending))
    return new


def _as_patch(files: dict[Path, tuple[list[str], list[str]]]) -> str:
    is_here = all(path.is_relative_to(Path.cwd()) for path in files)
    base = Path.cwd() if is_here else Path(os.path.commonpath([path.parent for path in files]))
    lines = [f"Apply with patch -p1, in {base}\n\n"]
    for path, (old, new) in files.items():
        name = path.relative_to(base).as_posix()
        # The tab ends a name that has spaces.
        names = f"a/{name}\t" if old else "/dev/null", f"b/{name}\t"
        for line in difflib.unified_diff(old, new, *names):
            lines.append(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n")
    return "".join(lines)


def _lines(text: str) -> list[str]:
    """Not ``splitlines``, which also splits at characters that a string may hold."""
    return re.findall(r"[^\n]*\n|[^\n]+", text)
