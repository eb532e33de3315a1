"""Where ``torch.onnx.export`` raises on valid graphs with branches, loops or unknown sizes."""

import functools
from typing import Any
from unittest import mock

import sympy
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode


@functools.cache
def prepare() -> None:
    """For the rest of the process, since they come after the model's run.

    No export that is right without this changes.
    """
    from torch.onnx._internal.exporter import _constants, _ir_passes
    from torch.onnx._internal.fx.passes.type_promotion import InsertTypePromotion

    set_version, promote = _ir_passes._maybe_set_opset_version, InsertTypePromotion._run
    guard = SymNode.guard_bool
    build: Any = getattr(proxy_tensor, "_build_proxy_for_sym_expr", None)

    def with_one_version(opset_imports: dict[str, int], domain: str, version: int | None) -> None:
        """A loop and a branch inside it would import two versions of their domain."""
        is_local = domain == _constants.LOCAL_FUNCTION_DOMAIN
        set_version(opset_imports, domain, None if is_local else version)

    def without_new_sizes(step: Any) -> Any:
        """A branch would take the unknown sizes before it for its own."""
        with step.fake_mode.shape_env.ignore_fresh_unbacked_symbols():
            return promote(step)

    def as_is_usual(node: SymNode, file: str, line: int) -> Any:
        """A kernel, which alone names its file, asks about unknown sizes to choose its method."""
        try:
            return guard(node, file, line)
        except GuardOnDataDependentSymNode:
            if not file or (answer := _usual_answer(node.expr)) is None:
                raise
        return answer

    def two_factors_at_a_time(tracer: Any, size: Any, *out: Any) -> Any:
        """A size that no node has yet is built from its factors, with ``operator.mul``."""
        if isinstance(size, sympy.Mul) and size.args[2:] and size not in tracer.sympy_expr_tracker:
            size = sympy.Mul(size.args[0], sympy.Mul(*size.args[1:]), evaluate=False)
        return build(tracer, size, *out)

    converting_subgraphs().start()
    if build:
        proxy_tensor._build_proxy_for_sym_expr = two_factors_at_a_time  # type: ignore[assignment]
    SymNode.guard_bool = as_is_usual  # type: ignore[assignment,method-assign]
    _ir_passes._maybe_set_opset_version = with_one_version
    InsertTypePromotion._run = without_new_sizes  # type: ignore[assignment,method-assign]


def converting_subgraphs() -> Any:
    """An If or a Loop is made at the final opset, so the converter never looks at its nodes."""
    from onnxscript.version_converter._version_converter import _VersionConverter

    plain = _VersionConverter.visit_graph_or_function

    def visit(converter: Any, graph: Any) -> None:
        plain(converter, graph)
        for attribute in (each for node in graph for each in node.attributes.values()):
            converter.visit_attribute(attribute)

    return mock.patch.object(_VersionConverter, "visit_graph_or_function", visit)


def _usual_answer(test: Any) -> bool | None:
    """A size is not 0, and two that one op takes side by side are equal."""
    if not isinstance(test, sympy.Eq | sympy.Ne | sympy.Gt):
        return None
    if test.lhs.is_Symbol and test.rhs.is_Symbol:
        return None if isinstance(test, sympy.Gt) else isinstance(test, sympy.Eq)
    terms = sympy.Add.make_args(test.lhs)
    is_size = not any(term.could_extract_minus_sign() or "Mod" in str(term) for term in terms)
    return not isinstance(test, sympy.Eq) if is_size and test.rhs == 0 else None
