"""Finding, for a node of a file, a form that every chosen runtime computes as plain ones do."""

import contextlib
import functools
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from opcheck.mend.runtime import forms
from opcheck.onnx_graph import op_kinds, rewriting
from opcheck.onnx_graph.arrays import as_float, is_float
from opcheck.onnx_graph.file import Node, OnnxFile
from opcheck.onnx_graph.pieces import PieceRunner
from opcheck.runtimes.protocol import Array

# These only spare the loop a check of the whole file, which has the last word.
_NEAR = {2: 1e-2, 4: 5e-5, 8: 5e-5}
_LARGEST_CONSTANT = 1_000_000


class FormSearch:
    """``runners`` run one file, each in a runtime."""

    def __init__(
        self, runners: Sequence[PieceRunner], node: Node, known: Mapping[str, Array]
    ) -> None:
        """Raises ``RuntimeFailure`` if nothing can say what the node should give."""
        self._runners, self._node, self._file = runners, node, runners[0].file
        self._values = {name: known[name] for name in node.inputs if name in known}
        for name in set(node.inputs) - known.keys() - self._file.stored.keys():
            makers = self._file.behind([name], lambda each: each not in known)
            [self._values[name]] = runners[0].run_elsewhere(makers, known, [name])
        self._expected = runners[0].run_elsewhere([node], self._values, node.outputs)

    @functools.cached_property
    def is_needed(self) -> bool:
        node = self._node
        is_plain = not node.is_random and not any(True for _ in op_kinds.subgraphs(node.raw))
        return is_plain and not self._is_right(None)

    def run(self, usual: str = "") -> forms.Form | None:
        """``usual`` is what helped the last node of this op."""
        found = list(forms.forms_of(self._alone(), self._file.opset))
        is_small = sum(each.size for each in self._expected) <= _LARGEST_CONSTANT
        if is_small and self._file.fixed.issuperset(self._node.outputs):
            found.insert(0, forms.as_constants(self._node.raw, self._expected))
        return next(filter(self._is_right, sorted(found, key=lambda form: form[0] != usual)), None)

    def _alone(self) -> ir.Node:
        """A copy that knows dtypes and ranks, but no sizes, which may differ in another run."""

        def described(name: str, array: Array, is_fixed: bool = False) -> ir.Value:
            dtype, fixed = (
                ir.DataType.from_numpy(array.dtype),
                ir.tensor(array) if is_fixed else None,
            )
            return ir.val(name, dtype, None if is_fixed else [None] * array.ndim, const_value=fixed)

        raw, file = self._node.raw, self._file
        given = {
            n: file.stored[n].numpy() for n in self._node.inputs if n in file.stored
        } | self._values
        names = map(self._node.input, range(len(raw.inputs)))
        inputs = [
            described(f"x{at}", given[n], n in file.fixed) if n else None
            for at, n in enumerate(names)
        ]
        outputs = [described(f"y{at}", array) for at, array in enumerate(self._expected)]
        return ir.node(
            raw.op_type, inputs, dict(raw.attributes), domain=raw.domain, outputs=outputs
        )

    def _is_right(self, form: forms.Form | None) -> bool:
        outputs = self._node.outputs
        model, feeds = self._runners[0].piece([self._node], self._values, outputs)
        with contextlib.suppress(Exception):  # A form that cannot be built or run is none.
            if form:
                rewriting.expand(model, {model.graph[0]: form[1]})
            piece = OnnxFile(self._file.path, model)
            results = (each.on(piece).run(piece.nodes, feeds, outputs) for each in self._runners)
            return all(all(map(_is_near, got, self._expected)) for got in results)
        return False


def _is_near(actual: Array, expected: Array) -> bool:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype) or not is_float(expected):
        return actual.dtype == expected.dtype and np.array_equal(actual, expected)
    got, want, share = as_float(actual), as_float(expected), _NEAR.get(expected.itemsize, 0.0)
    sizes = np.abs(want[np.isfinite(want)])
    return np.allclose(got, want, share, share * sizes.mean() if sizes.size else 0, equal_nan=True)
