"""A function's rewritten source, and how it takes the function's place for a while."""

import ast
import contextlib
import difflib
import gc
import linecache
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FunctionType

from opcheck.mend.rewrites import exportable
from opcheck.mend.rewrites.text import RUNTIME
from opcheck.results.base import Location


@dataclass(frozen=True)
class ModuleSource:
    """The text of a module in which one outermost function, and nothing else, may be rewritten."""

    path: str
    name: str
    """The function's qualified name."""
    original: str
    text: str
    functions: tuple[FunctionType, ...] = field(compare=False)
    """That function, and those that it has made so far."""
    done: tuple[tuple[str, Location], ...] = ()

    @property
    def key(self) -> tuple[str, str]:
        return self.path, self.name

    def original_lines(self) -> list[int]:
        """For each line of the text, by its number. A new line counts as the next old one."""
        old, new = ([line.strip() for line in t.split("\n")] for t in (self.original, self.text))
        lines = [0]
        for _, start, end, first, last in changed_lines(old, new, with_equal=True):
            lines += (max(start, min(start + n, end - 1)) + 1 for n in range(last - first))
        return lines


def changed_lines(
    old: list[str], new: list[str], with_equal: bool = False
) -> list[tuple[str, int, int, int, int]]:
    codes = difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
    return [code for code in codes if with_equal or code[0] != "equal"]


def outermost(qualified_name: str) -> str:
    return qualified_name.partition(".<locals>")[0]


def source_of(code: CodeType, functions: Iterable[FunctionType]) -> ModuleSource | None:
    """``functions`` are those of its file."""
    path, name = code.co_filename, outermost(code.co_qualname)
    if not (text := "".join(linecache.getlines(path))) or "<" in name:
        return None
    own = (each for each in functions if outermost(each.__code__.co_qualname) == name)
    return ModuleSource(path, name, text, text, tuple(own))


@contextlib.contextmanager
def swapped_in(sources: Iterable[ModuleSource], as_original: bool = True) -> Iterator[None]:
    """``as_original``, the new code reports the lines of the user's file."""
    with contextlib.ExitStack() as stack:
        for source in sources:
            codes = {code.co_qualname: code for code in codes_in(_compiled(source, as_original))}
            for function in source.functions:
                old = function.__code__
                new = None if old.co_name.startswith("<") else codes.get(old.co_qualname)
                if new and new.co_freevars == old.co_freevars:
                    stack.callback(setattr, function, "__code__", old)
                    function.__code__ = new
            for names in {id(f.__globals__): f.__globals__ for f in source.functions}.values():
                if RUNTIME not in names:
                    stack.callback(names.pop, RUNTIME)
                    names[RUNTIME] = exportable
        yield


def _compiled(source: ModuleSource, as_original: bool) -> CodeType:
    tree = ast.parse(source.text)
    lines = source.original_lines() if as_original else None
    for node in ast.walk(tree) if lines else ():
        if lines and isinstance(first := getattr(node, "lineno", None), int):
            last = lines[getattr(node, "end_lineno", first)]
            # The columns are those of the new text, and would mark the wrong words.
            vars(node).update(lineno=lines[first], end_lineno=last, col_offset=0, end_col_offset=0)
    return compile(tree, source.path, "exec", dont_inherit=True)


def codes_in(code: CodeType) -> Iterator[CodeType]:
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from (each, *codes_in(each))


def functions_in(path: str) -> list[FunctionType]:
    """A child has frozen its parent's objects, which hides them. It must never collect those."""
    is_frozen, collects = gc.get_freeze_count() > 0, gc.isenabled()
    gc.disable()
    try:
        gc.unfreeze()
        functions = (each for each in gc.get_objects() if type(each) is FunctionType)
        return [each for each in functions if each.__code__.co_filename == path]
    finally:
        if is_frozen:
            gc.freeze()
        if collects:
            gc.enable()
