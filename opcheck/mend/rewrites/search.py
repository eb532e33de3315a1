"""Rewrites the place at which capture stops, and captures again, until it stops no more."""

import ast
import dataclasses
import functools
import itertools
import linecache
import re
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any

from opcheck.mend.rewrites import expressions, statements
from opcheck.mend.rewrites.exportable.branching import TooManyWays
from opcheck.mend.rewrites.exportable.graph import Unmergeable
from opcheck.mend.rewrites.exportable.sequences import UnknownLength
from opcheck.mend.rewrites.sites import CodeSite, Stop, stops_of
from opcheck.mend.rewrites.sources import (
    ModuleSource,
    functions_in,
    outermost,
    source_of,
    swapped_in,
)
from opcheck.mend.rewrites.text import RUNTIME, Text, end_of, start_of
from opcheck.results.base import Location
from opcheck.support import debug

_MOST_EDITS = 80
_NEEDS_VALUE = re.compile(r"data-dependent|DataDependent|SymFloat\.__format__")
_NEEDS_INDEX = re.compile(r"specialized integer|__index__ returned|unhashable type: non-nested")

Sources = dict[tuple[str, str], ModuleSource]
"""By path and name."""


@dataclasses.dataclass(frozen=True)
class Rewritten:
    sources: Sources
    error: BaseException | None
    """What still stops the capture."""
    is_in_the_model: bool


def rewritten(
    capture: Callable[[], object],
    inputs: Sequence[Any],
    sources: Sources,
    is_harmful: Callable[[Stop], bool],
    on_step: Callable[[], None] = lambda: None,
    replaces: Callable[[str], bool] = lambda name: False,
) -> Rewritten:
    """``inputs`` are the leaves of the arguments, and ``is_harmful`` is asked about each guard.

    ``replaces`` is offered each of torch's functions that freezes a size, and says whether later
    captures do without it.
    """
    captured: Rewritten | None = None
    given_up: set[tuple[str, int]] = set()
    last_guard = None
    for _ in range(_MOST_EDITS):
        on_step()
        with swapped_in(sources.values(), as_original=False):
            stops = stops_of(capture, inputs)
        last = stops[-1] if stops else Stop(())
        now = Rewritten(sources, last.error, bool(last.sites))
        captured = captured if now.error else now
        functions = functools.cache(functions_in)  # Each search goes through all objects.
        relevant = [stop for stop in stops if not stop.guard or is_harmful(stop)]
        if any(s.guard and s.guard.frozen_axis and replaces(s.called) for s in relevant):
            continue
        for stop in {id(s) if s.error else s.sites[:1]: s for s in relevant}.values():
            if _line_of(stop) not in given_up and (new := _edited(stop, sources, functions)):
                last_guard = last_guard if now.error else _line_of(stop)
                sources = {**sources, new.key: new}
                break
        else:
            if not (now.error and captured and last_guard):
                return now
            # Freeing that size led to code that cannot be captured. Others may still be freed.
            given_up.add(last_guard)
            debug.note_error("while keeping a size dynamic", now.error)
            sources = captured.sources
    return captured or now


def _line_of(stop: Stop) -> tuple[str, int]:
    site = stop.sites[0] if stop.sites and stop.guard else None
    return (site.code.co_filename, site.start[0]) if site else ("", 0)


def _edited(
    stop: Stop, sources: Sources, functions: Callable[[str], list[FunctionType]]
) -> ModuleSource | None:
    """A lambda or a comprehension has no statements, so its caller's line is tried too."""
    inline = sum(1 for _ in itertools.takewhile(lambda site: site.is_inline, stop.sites))
    nearest = stop.sites if isinstance(stop.error, Unmergeable) else stop.sites[: inline + 1]
    tries = [(site, _edits) for site in nearest]
    tries += [(site, _last_resorts) for site in stop.sites if stop.error]
    for site, edits in tries:
        key = site.code.co_filename, outermost(site.code.co_qualname)
        if not (edits is _edits or key in sources):
            continue
        if not (source := sources.get(key) or source_of(site.code, functions(key[0]))):
            continue
        text = Text(source.text)
        node = text.node_at(site.start, site.end)
        is_in_function = any(isinstance(n, ast.FunctionDef) for n in text.ancestors(node)[1:])
        if is_in_function and (done := next(filter(None, edits(text, node, site, stop)), None)):
            line = source.original_lines()[site.start[0]]
            code = linecache.getline(source.path, line).strip()
            place = Location(source.path, line, source.name.rpartition(".")[2], code)
            return dataclasses.replace(
                source, text=text.edited(), done=(*source.done, (done, place))
            )
    return None


def _last_resorts(text: Text, node: Any, site: CodeSite, stop: Stop) -> Iterator[str | None]:
    yield statements.keep_until(text, node)


def _edits(text: Text, node: Any, site: CodeSite, stop: Stop) -> Iterator[str | None]:
    """Each gives what it has done, or None if it has left the text alone."""
    error, is_inline = stop.error, site.is_inline
    said = f"{type(error).__name__} {error}" if error else ""
    if isinstance(error, Unmergeable | TooManyWays):
        widen = statements.keep_more if isinstance(error, Unmergeable) else statements.keep_branches
        yield None if is_inline else widen(text, node)
        return
    if error:
        yield expressions.without_numpy(text, node, site.names)
        yield expressions.without_packing(text, text.function_of(node), site.names)
    if _iterates(text, node, site) and (loop := _loop_over(text, node)):
        is_statement = isinstance(loop, ast.For)
        yield statements.keep_loop(text, loop) if is_statement else expressions.collect(text, loop)
    if isinstance(node, ast.Call):
        yield expressions.twin(text, node, site.names, not isinstance(error, UnknownLength))
        if "Packed" in said:
            yield expressions.recurrent(text, node)
    elif site.operation == "UNPACK_SEQUENCE" and isinstance(node, ast.Tuple | ast.List):
        value = getattr(text.ancestors(node)[1], "value", None)
        if value and not text.source(value).startswith(f"{RUNTIME}.first("):
            yield expressions.through(text, value, "first", value, str(len(node.elts)))
    elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
        if any(isinstance(side, ast.List) for side in (node.left, node.right)):
            yield expressions.through(text, node, "times", node.left, node.right)
    elif isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load):
        is_one = not isinstance(node.slice, ast.Slice | ast.Tuple)
        if is_one and _NEEDS_INDEX.search(said):
            yield expressions.through(text, node, "pick", node.value, node.slice)
    needs_value = _NEEDS_VALUE.search(said) and not _NEEDS_INDEX.search(said)
    if not is_inline and (stop.is_test or needs_value):
        yield statements.keep_branches(text, node)
    if error:
        yield expressions.tensors_for_floats(text, text.function_of(node))


def _iterates(text: Text, node: ast.AST, site: CodeSite) -> bool:
    """Whether it takes the items of a loop, or makes the sequence that the loop goes over."""
    if site.operation in ("GET_ITER", "FOR_ITER"):
        return True
    loop = _loop_over(text, node)
    items = loop and (loop.iter if isinstance(loop, ast.For) else loop.generators[0].iter)
    return (
        isinstance(node, ast.Call)
        and items is not None
        and start_of(items) <= start_of(node) <= end_of(items)
        and expressions.as_sequence(text, node).startswith(RUNTIME)
        and not text.source(node).startswith("len(")
    )


def _loop_over(text: Text, node: ast.AST) -> Any:
    kinds = ast.For | ast.ListComp | ast.GeneratorExp
    return next((each for each in text.ancestors(node) if isinstance(each, kinds)), None)
