"""onnxscript's optimizer as named rules, any of which can be left out."""

import contextlib
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any
from unittest import mock

import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript import rewriter
from onnxscript.optimizer import _constant_folding as folding

_SNIPPET = """\
from onnxscript import rewriter

# Before torch.onnx.export:
rewriter._DEFAULT_REWRITE_RULES = tuple(
    rule
    for rule in rewriter._DEFAULT_REWRITE_RULES
    if not any(text in (rule.name or str(rule._target_pattern)) for text in {texts!r})
)"""
_PASSES = {
    "merging of equal nodes": passes.CommonSubexpressionEliminationPass,
    "merging of equal weights": passes.DeduplicateInitializersPass,
}


@contextlib.contextmanager
def leaving_out(skipped: Collection[str]) -> Iterator[dict[str, None]]:
    """While optimizing. Gives the names of the rules that changed something or raised, in order."""
    acted: dict[str, None] = {}

    def gated(function: Any, name_of: Callable[..., str], idle: Any = None) -> Any:
        def run(*args: Any, **kwargs: Any) -> Any:
            name = name_of(*args)
            if name in skipped:
                return idle and idle(*args)
            try:
                result = function(*args, **kwargs)
            except Exception:
                acted[name] = None
                raise
            if result is not None and getattr(result, "modified", True):
                acted[name] = None
            return result

        return run

    def evaluators(domain: str, op: str, version: int) -> list[Any]:
        found = look_up(domain, op, version)
        return [gated(each, lambda *_: f"simplification of {op}") for each in found]

    def unchanged(_: object, model: ir.Model) -> Any:
        return ir.passes.PassResult(model, modified=False)

    look_up = folding.registry.lookup_evaluators
    evaluator = folding._reference_evaluator
    rule_names: dict[Any, str] = {}

    def rule_name(rule: Any, *_: object) -> str:
        if rule not in rule_names:
            rule_names[rule] = f"rule {_text_of(rule)}"
        return rule_names[rule]

    patches: list[tuple[Any, str, Any]] = [
        (rewriter.RewriteRule, "try_rewrite", gated(rewriter.RewriteRule.try_rewrite, rule_name)),
        (folding.registry, "lookup_evaluators", evaluators),
        (evaluator, "evaluate", gated(evaluator.evaluate, lambda _, op, *__: f"folding of {op}")),
        *(
            (kind, "call", gated(kind.call, lambda *_, name=name: name, unchanged))
            for name, kind in _PASSES.items()
        ),
    ]
    with contextlib.ExitStack() as stack:
        for owner, attribute, replacement in patches:
            stack.enter_context(mock.patch.object(owner, attribute, replacement))
        yield acted


def snippet_for(skipped: Collection[str]) -> str:
    """Python that leaves the same rules out of a plain export, if a list of rules has them all."""
    listed = {f"rule {text}": text for text in map(_text_of, rewriter._DEFAULT_REWRITE_RULES)}
    if not listed.keys() >= set(skipped):
        return ""
    return _SNIPPET.format(texts=sorted(listed[name] for name in skipped))


def _text_of(rule: Any) -> str:
    """A rule without a name goes by the first node of its pattern, such as ``Add (x, 0)``."""
    first = re.search(r" = (.*)", str(rule._target_pattern))
    return str(rule.name or (first[1] if first else "without a name"))
