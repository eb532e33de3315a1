"""Taking chosen calls through decomposition and type promotion untouched.

While the exporter works, such a call is an opaque op. Afterwards it is the real op again, so the
node checks compare its translation with what the model called.
"""

import contextlib
import functools
import operator
import traceback
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from opcheck.fx.graph import Graph, Site
from opcheck.support.errors import causes

_ORIGIN, _KEPT = "opcheck_origin", "opcheck_kept"
_SCALARS = (torch.SymInt, torch.SymFloat, torch.SymBool)


def decompose_keeping(
    captured: ExportedProgram,
    kept: Collection[str],
    decompose: Callable[[ExportedProgram], ExportedProgram],
) -> ExportedProgram:
    """``kept`` are names of sites. Each node of the result knows its ``origin_of``."""
    sites = Graph(captured.graph_module).all_sites()
    for site in sites:
        site.node.meta["custom"] = {**site.node.meta.get("custom", {}), _ORIGIN: site.name}
    if not kept:
        return decompose(captured)
    with _hidden([site for site in sites if site.name in kept]):
        decomposed = decompose(captured)
    for module in decomposed.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            for node in module.graph.find_nodes(op="call_function", target=_opaque_op()):
                _reveal(node, decomposed if module is decomposed.graph_module else None)
            module.recompile()
    return decomposed


def origin_of(node: torch.fx.Node) -> str | None:
    """The name of the captured site that a decomposed node comes from."""
    return node.meta.get("custom", {}).get(_ORIGIN)  # type: ignore[no-any-return]


def origin_of_error(error: BaseException) -> str | None:
    """The captured site that one of FX's interpreters was at when it raised."""
    frames = [frame for each in causes(error) for frame, _ in traceback.walk_tb(each.__traceback__)]
    nodes = (v for f in reversed(frames) for v in f.f_locals.values() if type(v) is torch.fx.Node)
    return next(filter(None, map(origin_of, nodes)), None)


def can_keep(site: Site) -> bool:
    call = site.call
    outputs = call.output if isinstance(call.output, tuple | list) else [call.output]
    return _without_writing(call.target) is not None and all(map(torch.is_tensor, outputs))


def was_kept(node: torch.fx.Node) -> bool:
    return _KEPT in node.meta


def _without_writing(op: Any) -> Any:
    """The op itself, or the one that returns what an in-place op writes."""
    if not isinstance(op, torch._ops.OpOverload):
        return None
    if not op._schema.is_mutable:
        return op
    namespace, name, overload = str(op).split(".")
    packet = name.endswith("_") and getattr(getattr(torch.ops, namespace), name[:-1], None)
    return getattr(packet, overload, None)


class _HiddenCall:
    """An op and its arguments, but for the tensors and symbols that the opaque op is given."""

    def __init__(self, site: Site, args: Any, kwargs: Any) -> None:
        self.name, self.target = site.node.name, _without_writing(site.call.target)
        self.is_single = torch.is_tensor(site.call.output)
        self._leaves, self._structure = pytree.tree_flatten((args, kwargs))
        self.tensors = [leaf for leaf in self._leaves if torch.is_tensor(leaf)]
        self.scalars = [leaf for leaf in self._leaves if isinstance(leaf, _SCALARS)]

    def bind(self, tensors: Any, scalars: Any) -> Any:
        tensors, scalars = iter(tensors), iter(scalars)
        leaves = [
            next(tensors) if torch.is_tensor(v) else next(scalars) if type(v) in _SCALARS else v
            for v in self._leaves
        ]
        return pytree.tree_unflatten(leaves, self._structure)


_calls: list[_HiddenCall] = []


@functools.cache
def _opaque_op() -> Any:
    def run(key: int, tensors: list[torch.Tensor], scalars: list[Any]) -> list[torch.Tensor]:
        call = _calls[key]
        try:
            args, kwargs = call.bind(tensors, scalars)
            outputs = call.target(*args, **kwargs)
        except (RuntimeError, ValueError):
            # Other ops' decompositions may have changed the strides that a view counted on.
            args, kwargs = call.bind([each.contiguous() for each in tensors], scalars)
            outputs = call.target(*args, **kwargs)
        return [output.clone() for output in pytree.tree_leaves(outputs)]

    schema = "(int key, Tensor[] tensors, Scalar[] scalars) -> Tensor[]"
    torch.library.define("opcheck::kept", schema)
    torch.library.impl("opcheck::kept", "default", run)
    torch.library.register_fake("opcheck::kept", run)
    return torch.ops.opcheck.kept.default


@contextlib.contextmanager
def _hidden(sites: list[Site]) -> Iterator[None]:
    """Decomposing runs the graph, so a node's target may be any function meanwhile."""

    def hide(site: Site) -> Callable[..., Any]:
        def kept(*args: Any, **kwargs: Any) -> Any:
            _calls.append(call := _HiddenCall(site, args, kwargs))
            outputs = _opaque_op()(len(_calls) - 1, call.tensors, call.scalars)
            if call.target is not site.call.target:
                return args[0].copy_(outputs[0])
            return outputs[0] if call.is_single else type(site.call.output)(outputs)

        return kept

    _opaque_op()
    try:
        for site in sites:
            site.node.target = hide(site)
        yield
    finally:
        for site in sites:
            site.node.target = site.call.target


def _reveal(node: Any, owner: ExportedProgram | None) -> None:
    key, tensors, scalars = node.args
    call = _calls[key]
    args, kwargs = call.bind(tensors, scalars)
    with node.graph.inserting_before(node):
        real = node.graph.create_node("call_function", call.target, args, kwargs, call.name)
    real.meta.update(node.meta, val=tuple(node.meta["val"]))
    real.meta.pop("torch_fn", None)
    real.meta[_KEPT] = True
    node.replace_all_uses_with(real)
    node.graph.erase_node(node)
    if call.is_single:
        real.meta["val"] = real.meta["val"][0]
        for item in list(real.users):
            assert item.target is operator.getitem
            item.replace_all_uses_with(real)
            if owner is not None:
                owner.graph_signature.replace_all_uses(item.name, real.name)
            item.graph.erase_node(item)
