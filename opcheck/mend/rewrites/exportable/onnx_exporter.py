"""Where ``torch.onnx.export`` fails on valid graphs with branches, loops or unknown sizes."""

import functools
import operator
from typing import Any
from unittest import mock

import sympy
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils._sympy.reference import PythonReferenceAnalysis


@functools.cache
def prepare() -> None:
    """For the rest of the process, since those steps come after the model's run.

    No export that is right without this changes.
    """
    for patch in (
        converting_subgraphs,
        _with_one_version,
        _promoting_without_new_sizes,
        _with_usual_answers,
        _two_factors_at_a_time,
        _asserting_ratios,
    ):
        patch().__enter__()


def converting_subgraphs() -> Any:
    """An If or a Loop is made at the final opset, so the converter never looks at its nodes."""
    from onnxscript.version_converter._version_converter import _VersionConverter

    plain = _VersionConverter.visit_graph_or_function

    def visit(converter: Any, graph: Any) -> None:
        plain(converter, graph)
        for attribute in (each for node in graph for each in node.attributes.values()):
            converter.visit_attribute(attribute)

    return mock.patch.object(_VersionConverter, "visit_graph_or_function", visit)


def _with_one_version() -> Any:
    """A loop and a branch inside it would import two versions of their domain."""
    from torch.onnx._internal.exporter import _constants, _ir_passes

    plain = _ir_passes._maybe_set_opset_version

    def set_version(opset_imports: dict[str, int], domain: str, version: int | None) -> None:
        is_local = domain == _constants.LOCAL_FUNCTION_DOMAIN
        plain(opset_imports, domain, None if is_local else version)

    return mock.patch.object(_ir_passes, "_maybe_set_opset_version", set_version)


def _promoting_without_new_sizes() -> Any:
    """A branch would take the unknown sizes before it for its own."""
    from torch.onnx._internal.fx.passes.type_promotion import InsertTypePromotion

    plain = InsertTypePromotion._run

    def promote(step: Any) -> Any:
        with step.fake_mode.shape_env.ignore_fresh_unbacked_symbols():
            return plain(step)

    return mock.patch.object(InsertTypePromotion, "_run", promote)


def _with_usual_answers() -> Any:
    """A kernel, which alone names its file, asks about unknown sizes to choose its method."""
    plain = SymNode.guard_bool

    def guard(node: SymNode, file: str, line: int) -> Any:
        try:
            return plain(node, file, line)
        except GuardOnDataDependentSymNode:
            if not file or (answer := _usual_answer(node.expr)) is None:
                raise
        return answer

    return mock.patch.object(SymNode, "guard_bool", guard)


def _usual_answer(test: Any) -> bool | None:
    """A size is not 0, and two that one op takes side by side are equal."""
    if not isinstance(test, sympy.Eq | sympy.Ne | sympy.Gt):
        return None
    if test.lhs.is_Symbol and test.rhs.is_Symbol:
        return None if isinstance(test, sympy.Gt) else isinstance(test, sympy.Eq)
    terms = sympy.Add.make_args(test.lhs)
    is_size = not any(term.could_extract_minus_sign() or "Mod" in str(term) for term in terms)
    return not isinstance(test, sympy.Eq) if is_size and test.rhs == 0 else None


def _two_factors_at_a_time() -> Any:
    """A size that no node has yet is built from its factors, with ``operator.mul``."""
    name = "_build_proxy_for_sym_expr"
    plain: Any = getattr(proxy_tensor, name, None)

    def build(tracer: Any, size: Any, *out: Any) -> Any:
        if isinstance(size, sympy.Mul) and size.args[2:] and size not in tracer.sympy_expr_tracker:
            size = sympy.Mul(size.args[0], sympy.Mul(*size.args[1:]), evaluate=False)
        return plain(tracer, size, *out)

    return mock.patch.object(proxy_tensor, name, build, create=True)


def _asserting_ratios() -> Any:
    """The class that writes assertions into a graph cannot divide two sizes."""
    divide = staticmethod(operator.truediv)
    return mock.patch.object(PythonReferenceAnalysis, "int_truediv", divide)
