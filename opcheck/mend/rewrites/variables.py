"""What a function must declare, when statements are moved into it from the function around it."""

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from opcheck.mend.rewrites.text import (
    COMPREHENSIONS,
    FUNCTIONS,
    LOOPS,
    SCOPES,
    Text,
    end_of,
    own_nodes,
    start_of,
)


@dataclass(frozen=True)
class Variables:
    """Those that the statements assign. The rest become the new function's own."""

    shared: list[str]
    """It declares them ``nonlocal``."""
    passed: list[str]
    """It reads their old values, and nothing reads the new ones."""
    unbound: list[str]
    """Shared, and assigned nowhere else."""
    of_module: list[str]


def variables_of(text: Text, moved: Sequence[ast.AST], is_repeated: bool = False) -> Variables:
    function = text.function_of(moved[0])
    inside = {node for each in moved for node in ast.walk(each)}
    outside = [node for node in ast.walk(function) if node not in inside and node is not function]
    own = set(own_nodes(function.body))
    loops = [each for each in text.ancestors(moved[0]) if isinstance(each, LOOPS) and each in own]
    loops = [each for each in loops if each not in inside][is_repeated:]
    later = start_of(loops[-1]) if loops else end_of(moved[-1])

    assigned = dict.fromkeys(_assigned(moved))
    of_module = _declared(own, ast.Global) & assigned.keys()
    read_here = set(_read(inside))
    live = set(_read(n for n in outside if n not in own or _start_of(n) >= later))
    live |= _declared(own - inside, ast.Nonlocal) | _declared(set(outside) - own, ast.Nonlocal)
    parameters = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
    kept = [n for n in own_nodes(function.body, (*SCOPES, *COMPREHENSIONS)) if n not in inside]
    bound = {*parameters, *_assigned(kept, nested=False), *_declared(own, ast.Nonlocal)}
    before = (s for s in function.body if isinstance(s, ast.Assign) and end_of(s) < later)
    is_set = {*parameters, *_assigned([s for s in before if end_of(s) < start_of(moved[0])])}

    needed = [name for name in assigned if name not in of_module]
    needed = [name for name in needed if name in live or name in read_here & bound]
    passed = [n for n in needed if n in is_set - live and not (loops or is_repeated)]
    shared = [name for name in needed if name not in passed]
    return Variables(shared, passed, [n for n in shared if n not in bound], sorted(of_module))


def _start_of(node: ast.AST) -> tuple[int, int]:
    return start_of(node) if hasattr(node, "lineno") else (0, 0)


def _assigned(nodes: Sequence[ast.AST], nested: bool = True) -> Iterator[str]:
    for node in own_nodes(nodes, (*SCOPES, *COMPREHENSIONS)) if nested else nodes:
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            yield node.id
        elif isinstance(node, ast.alias):
            yield node.asname or node.name.partition(".")[0]
        elif isinstance(node, FUNCTIONS):
            yield node.name
            yield from sorted(_declared(set(ast.walk(node)), ast.Nonlocal)) if nested else ()


def _read(nodes: Iterator[ast.AST] | set[ast.AST]) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            yield node.target.id


def _declared(nodes: set[ast.AST], kind: type[ast.Global | ast.Nonlocal]) -> set[str]:
    return {name for node in nodes if isinstance(node, kind) for name in node.names}
