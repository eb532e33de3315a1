"""Edits of a module's text that keep its comments and its layout."""

import ast
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

RUNTIME = "exportable"
"""The name by which rewritten code calls that package."""
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
COMPREHENSIONS = (ast.ListComp, ast.GeneratorExp, ast.SetComp, ast.DictComp)
SCOPES = (*FUNCTIONS, ast.Lambda, ast.ClassDef)
LOOPS = (ast.For, ast.While)

Position = tuple[int, int]
"""A line, from 1, and a byte in it."""


def start_of(node: Any) -> Position:
    decorators = getattr(node, "decorator_list", ())
    return (decorators[0].lineno if decorators else node.lineno), node.col_offset


def end_of(node: Any) -> Position:
    return node.end_lineno, node.end_col_offset


def own_nodes(nodes: Sequence[ast.AST], beyond: Any = SCOPES) -> Iterator[ast.AST]:
    """Without what is inside nodes of those types."""
    for node in nodes:
        yield node
        if not isinstance(node, beyond):
            yield from own_nodes(list(ast.iter_child_nodes(node)), beyond)


class Text:
    """Edits are collected, in the positions of the parsed text, and made by ``edited``."""

    def __init__(self, text: str) -> None:
        self.tree, self._bytes = ast.parse(text), text.encode()
        self._lines = self._bytes.splitlines(keepends=True)
        self._offsets = [0, 0, *itertools.accumulate(map(len, self._lines))]
        self._parents = {c: n for n in ast.walk(self.tree) for c in ast.iter_child_nodes(n)}
        self._edits: list[tuple[int, int, bytes]] = []
        self._names: set[str] = set()

    def edited(self) -> str:
        parts, done = [], 0
        for start, end, new in sorted(self._edits, key=lambda edit: edit[:2]):
            parts += [self._bytes[done:start], new]
            done = max(done, end)
        return b"".join([*parts, self._bytes[done:]]).decode()

    def node_at(self, start: Position, end: Position) -> ast.AST:
        """The smallest that holds this stretch."""
        placed = (n for n in ast.walk(self.tree) if isinstance(n, ast.expr | ast.stmt))
        return [self.tree, *(n for n in placed if start_of(n) <= start and end <= end_of(n))][-1]

    def ancestors(self, node: ast.AST) -> list[Any]:
        """The node itself comes first."""
        return [node, *self.ancestors(self._parents[node])] if node in self._parents else [node]

    def function_of(self, node: ast.AST) -> ast.FunctionDef:
        return next(each for each in self.ancestors(node)[1:] if isinstance(each, ast.FunctionDef))

    def block_of(self, statement: ast.stmt) -> list[ast.stmt]:
        fields = (value for _, value in ast.iter_fields(self._parents[statement]))
        return next(value for value in fields if isinstance(value, list) and statement in value)

    def statement_of(self, node: ast.AST) -> ast.stmt:
        """The innermost that has its lines to itself."""
        statements = (each for each in self.ancestors(node) if isinstance(each, ast.stmt))
        return next(each for each in statements if self.has_own_lines(each))

    def has_own_lines(self, node: ast.stmt) -> bool:
        rest = self._lines[end_of(node)[0] - 1][end_of(node)[1] :]
        return self.begins_its_line(node) and rest.strip()[:1] in (b"", b"#")

    def begins_its_line(self, node: ast.stmt) -> bool:
        line = self._lines[node.lineno - 1]
        return not line[: node.col_offset].strip() and not re.match(rb"\s*elif\b", line)

    def margin(self, node: ast.stmt) -> str:
        return self._lines[node.lineno - 1][: node.col_offset].decode()

    def source(self, node: ast.AST) -> str:
        return self.between(start_of(node), end_of(node))

    def between(self, start: Position, end: Position) -> str:
        return self._bytes[self._offset(start) : self._offset(end)].decode()

    def find(self, pattern: bytes, after: Position) -> Position:
        """Where the next match ends. Comments are skipped."""
        found = re.compile(rb"(?:#.*|[^#])*?" + pattern).match(self._bytes, self._offset(after))
        assert found
        line = self._bytes.count(b"\n", 0, found.end()) + 1
        return line, found.end() - self._offsets[line]

    def new_name(self, stem: str, function: ast.AST) -> str:
        outermost = [each for each in self.ancestors(function) if isinstance(each, FUNCTIONS)][-1]
        taken = {*re.findall(r"\w+", self.source(outermost)), *self._names}
        name = next(f"{stem}_{n}" for n in itertools.count(1) if f"{stem}_{n}" not in taken)
        self._names.add(name)
        return name

    def replace(self, start: Position, end: Position, new: str) -> None:
        self._edits.append((self._offset(start), self._offset(end), new.encode()))

    def replace_node(self, node: ast.AST, new: str) -> None:
        self.replace(start_of(node), end_of(node), new)

    def insert(self, at: Position, new: str) -> None:
        self.replace(at, at, new)

    def add_lines(self, before: int, margin: str, lines: Sequence[str]) -> None:
        self.insert((before, 0), "".join(f"{margin}{line}\n" for line in lines))

    def indent(self, statements: Sequence[ast.stmt], by: str) -> None:
        nodes = (node for statement in statements for node in ast.walk(statement))
        texts = (node for node in nodes if isinstance(node, ast.Constant | ast.JoinedStr))
        in_text = {line + 1 for node in texts for line in range(node.lineno, end_of(node)[0])}
        for line in range(start_of(statements[0])[0], end_of(statements[-1])[0] + 1):
            if line not in in_text and self._lines[line - 1].strip():
                self.insert((line, 0), by)

    def _offset(self, position: Position) -> int:
        return self._offsets[position[0]] + position[1]
