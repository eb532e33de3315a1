"""Moves branches and the bodies of loops into functions, which ``exportable`` can run at will."""

import ast
import re
from collections.abc import Iterator, Sequence
from typing import Any

from opcheck.mend.rewrites import expressions
from opcheck.mend.rewrites.text import LOOPS, RUNTIME, SCOPES, Text, end_of, own_nodes, start_of
from opcheck.mend.rewrites.variables import Variables, variables_of

BRANCH = "both sides of a branch are kept"
_BRANCHES = re.compile(r"branches_\d+")
_GENERATED = re.compile(r"(branches|step)_\d+")


def keep_branches(text: Text, node: ast.AST) -> str | None:
    """Takes the statement, and as much more as its ``return``, ``break`` or ``continue`` skip."""
    statement = text.statement_of(node)
    function = text.function_of(statement)
    if isinstance(statement, ast.While):
        return keep_loop(text, statement)
    # In such a function tests make ways already, so the cure is to join this statement's earlier.
    if _GENERATED.fullmatch(function.name) and any(_jumps([statement])):
        return None
    return _wrap(text, [statement])


def keep_more(text: Text, node: ast.AST) -> str | None:
    """For ways that cannot be joined where they end: the code after them is traced in each."""
    statement = text.statement_of(node)
    if not _is_branches(node):
        return None if RUNTIME in ast.unparse(node) else keep_branches(text, node)
    block, function = text.block_of(statement), text.function_of(statement)
    own = text.ancestors(statement)
    for outer in own[: own.index(function)]:
        if isinstance(outer, ast.stmt) and text.has_own_lines(outer):
            block = text.block_of(outer)
            if rest := block[block.index(outer) + 1 :]:
                first = [block[block.index(outer) - 1]] if outer is statement else []
                is_covered = block is function.body and _GENERATED.fullmatch(function.name)
                return None if is_covered else _wrap(text, [*first, outer, *rest])
    return None


def keep_until(text: Text, node: ast.AST) -> str | None:
    """For code that cannot take what the last branch before it has joined."""
    calls = (each for each in own_nodes(text.function_of(node).body) if isinstance(each, ast.Call))
    before = [each for each in calls if _is_branches(each) and start_of(each) <= start_of(node)]
    return next(filter(None, (keep_more(text, each) for each in reversed(before))), None)


def _is_branches(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and bool(_BRANCHES.fullmatch(ast.unparse(node.func)))


def keep_loop(text: Text, loop: ast.For | ast.While) -> str | None:
    if not (text.has_own_lines(loop) and text.begins_its_line(loop.body[0])):
        return None
    function, margin = text.function_of(loop), text.margin(loop)
    step, unit = text.new_name("step", function), _unit(text, function)
    head: list[ast.AST] = [loop.target] if isinstance(loop, ast.For) else []
    found = variables_of(text, [*head, *loop.body], is_repeated=True)
    if isinstance(loop, ast.While):
        found = _with_those_of_the_test(text, loop, found)
    flags, after = _replace_jumps(text, loop, function)
    parameter, first = "", []
    if isinstance(loop, ast.For):
        parameter = text.source(loop.target)
        if not isinstance(loop.target, ast.Name) or parameter in found.shared:
            item = text.new_name("item", function)
            parameter, first = item, [f"{parameter} = {item}"]
        call = f"loop({expressions.as_sequence(text, loop.iter)}, {step})"
    else:
        call = f"loop_while(lambda: {expressions.as_argument(text, loop.test)}, {step})"

    last = loop.iter if isinstance(loop, ast.For) else loop.test
    starts = "".join(f"{name} = {value}\n{margin}" for name, value in flags.items())
    colon = text.find(b":", end_of(last))
    text.replace(start_of(loop), colon, f"{starts}def {step}({parameter}):")
    declared = _declare(text, function, loop.body, found, list(flags))
    text.add_lines(colon[0] + 1, text.margin(loop.body[0]), [*declared, *first])
    lines = [f"{RUNTIME}.{call}", *(line.replace("\t", unit) for line in after)]
    text.add_lines(end_of(loop.body[-1])[0] + 1, margin, lines)
    return expressions.LOOP


def _with_those_of_the_test(text: Text, loop: ast.While, found: Variables) -> Variables:
    tested = {node.id for node in ast.walk(loop.test) if isinstance(node, ast.Name)}
    stores = (n for n in own_nodes(loop.body) if isinstance(n, ast.Name))
    assigned = {node.id for node in stores if isinstance(node.ctx, ast.Store)}
    shared = [*found.shared, *sorted(tested & assigned - {*found.shared, *found.of_module})]
    return Variables(shared, found.passed, found.unbound, found.of_module)


def _replace_jumps(
    text: Text, loop: ast.For | ast.While, function: ast.FunctionDef
) -> tuple[dict[str, str], list[str]]:
    """Returns new variables with their first values, and the lines that read them."""
    flags: dict[str, str] = {}
    after, jumps = [], list(_jumps(loop.body))
    result, returned, ended = (text.new_name(s, function) for s in ("result", "returned", "ended"))
    if any(isinstance(jump, ast.Return) for jump in jumps):
        flags |= {result: f"{RUNTIME}.UNSET", returned: "False"}
        after = [f"if {returned}:", f"\treturn {result}"]
    if loop.orelse:
        flags[ended] = "True"
        line, end = text.find(b"else", end_of(loop.body[-1]))
        text.replace((line, end - len("else")), (line, end), f"if {ended}")
    for jump in jumps:
        then = f"\n{text.margin(jump)}" if text.has_own_lines(jump) else "; "
        leave = f"return {RUNTIME}.BREAK"
        if isinstance(jump, ast.Return):
            keyword = jump.lineno, jump.col_offset + len("return")
            text.replace(start_of(jump), keyword, f"{result} =" + ("" if jump.value else " None"))
            text.insert(end_of(jump), f"{then}{returned} = True{then}{leave}")
        elif isinstance(jump, ast.Break):
            text.replace_node(jump, f"{ended} = False{then}{leave}" if loop.orelse else leave)
        else:
            text.replace_node(jump, "return")
    return flags, after


def _wrap(text: Text, span: list[ast.stmt]) -> str | None:
    function, jumps = text.function_of(span[0]), list(_jumps(span))
    kinds, around = set(map(type, jumps)), text.ancestors(span[0])
    around = around[: around.index(function)]
    inner = zip(around[1:], around, strict=False)
    loop = next((n for n, child in inner if isinstance(n, LOOPS) and child in n.body), None)
    if loop and kinds & {ast.Break, ast.Return}:
        is_counted = isinstance(loop, ast.While) or "range(" in ast.unparse(loop.iter)
        return keep_loop(text, loop) if is_counted else _wrap(text, [loop])
    if kinds:
        body = loop.body if loop else function.body
        span = body[next(at for at, statement in enumerate(body) if statement in around) :]
        if set(map(type, jumps := list(_jumps(span)))) != kinds:
            return _wrap(text, span)
    body = [each for each in function.body if not isinstance(each, ast.Nonlocal | ast.Global)]
    if span == body and _GENERATED.fullmatch(function.name):
        return None  # That has been done, and would be done again for ever.
    nodes = list(own_nodes(span))
    if any(isinstance(n, ast.Yield | ast.YieldFrom | ast.Await | ast.Nonlocal) for n in nodes):
        return None

    name, found = text.new_name("branches", function), variables_of(text, span)
    margin, unit = text.margin(span[0]), _unit(text, function)
    declared = _declare(text, function, span, found, [])
    head = f"def {name}({', '.join(f'{each}={each}' for each in found.passed)}):"
    lines = [f"@{RUNTIME}.branches", head, *(unit + line for line in declared)]
    text.add_lines(start_of(span[0])[0], margin, lines)
    text.indent(span, unit)
    for jump in jumps:
        if isinstance(jump, ast.Continue):
            text.replace_node(jump, "return")
    call = f"return {name}()" if ast.Return in kinds else f"{name}()"
    text.add_lines(end_of(span[-1])[0] + 1, margin, [call])
    return BRANCH


def _declare(
    text: Text, function: ast.FunctionDef, moved: Sequence[Any], found: Variables, more: list[str]
) -> list[str]:
    """The new function's first lines. Also edits what would mean something else inside it."""
    if found.unbound:
        is_head = (s for s in function.body[:-1] if isinstance(s, ast.Nonlocal | ast.Global))
        first = function.body[len(list(is_head)) + (ast.get_docstring(function) is not None)]
        unset = " = ".join([*found.unbound, f"{RUNTIME}.UNSET"])
        text.add_lines(start_of(first)[0], text.margin(first), [unset])
    for node in own_nodes(moved):
        if isinstance(node, ast.AnnAssign) and ast.unparse(node.target) in found.shared:
            if node.value:
                text.replace(end_of(node.target), text.find(b"=", end_of(node.annotation)), " =")
            else:
                text.replace_node(node, "pass")
        elif isinstance(node, ast.Call) and ast.unparse(node) == "super()" and function.args.args:
            text.replace_node(node, f"super(__class__, {function.args.args[0].arg})")
    kinds = {"nonlocal": [*found.shared, *more], "global": found.of_module}
    return [f"{kind} {', '.join(names)}" for kind, names in kinds.items() if names]


def _jumps(statements: Sequence[ast.AST]) -> Iterator[ast.stmt]:
    """Those that leave the statements."""
    yield from (node for node in own_nodes(statements) if isinstance(node, ast.Return))
    for node in own_nodes(statements, (*SCOPES, *LOOPS)):
        if isinstance(node, ast.Break | ast.Continue):
            yield node
        elif isinstance(node, LOOPS):
            yield from (j for j in _jumps(node.orelse) if not isinstance(j, ast.Return))


def _unit(text: Text, function: ast.FunctionDef) -> str:
    return text.margin(function.body[0]).removeprefix(text.margin(function))
