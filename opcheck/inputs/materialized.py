"""Seeded, ordinary, valid inputs, made from a call's metadata alone."""

import functools
import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from opcheck.fx import tensors
from opcheck.fx.call import Call, Slot
from opcheck.fx.graph import subgraphs_of
from opcheck.inputs.domains import Domain, away_from_zero, domains_for
from opcheck.inputs.symbols import Sizes

# A prime, so that the rows of a large tensor do not repeat.
_POOL_SIZE = 1_000_003
_LARGEST_DRAWN_AFRESH = 16_384
_LARGEST_ORDINARY_INTEGER = 9
_PLAIN_DATA = ("self", "other", "input", "tensors", "src", "values", "a", "b", "min", "max")


class ImpossibleSizes(Exception):
    """The sizes chosen for a draw contradict each other."""


def seed_with(*identity: object) -> None:
    """So that what is drawn for one purpose does not depend on what was drawn before."""
    digest = hashlib.sha256(repr(identity).encode()).digest()
    torch.default_generator.manual_seed(int.from_bytes(digest[:7]))


class Materializer:
    """Draws a call's inputs. It reseeds torch's global generator."""

    def __init__(self, seed: int, user_domains: Mapping[str, Mapping[str, Any]]) -> None:
        self._seed = seed
        self._user_domains = user_domains

    def draw(
        self, call: Call, sizes: Sizes, draw: object, never_negative: Sequence[int] = ()
    ) -> list[Any]:
        """Inputs that depend only on the seed, the signature and the other arguments."""
        self.reseed(call.signature, draw)
        values = [self._ordinary(metadata, sizes) for metadata in call.inputs]
        arguments = call.named()
        for name, domain in self.domains(call).items():
            slots = tensors.leaves(arguments[name])
            named = call.named(values)
            for slot, valid in zip(slots, tensors.leaves(domain(named[name], named)), strict=True):
                if isinstance(slot, Slot):
                    values[slot.index] = valid.to(call.inputs[slot.index].dtype)
        for index in never_negative:
            # Negating would put the index -size out of range.
            mirrored = ~values[index] if index in self.confined_slots(call) else -values[index]
            values[index] = values[index].maximum(mirrored)
        return [
            lay_out(value, meta, sizes) for value, meta in zip(values, call.inputs, strict=True)
        ]

    def reseed(self, *identity: object) -> None:
        seed_with(self._seed, *identity)

    def domains(self, call: Call) -> dict[str, Domain]:
        """The domains of the arguments that hold tensors."""
        domains = domains_for(call, self._user_domains)
        arguments = call.named(call.inputs) if domains else {}
        return {
            name: domain
            for name, domain in domains.items()
            if tensors.tensors_in(arguments.get(name))
        }

    def knows_domain(self, call: Call) -> bool:
        """Another library's op may have preconditions that no table here can know."""
        inner = (site.call for graph in subgraphs_of(call) for site in graph.all_sites())
        foreign = [each for each in (call, *inner) if is_foreign(each) and not each.is_control_flow]
        return all(each is call and self.domains(call) for each in foreign)

    def may_crash_eager(self, call: Call) -> bool:
        """Whether the op is somebody else's code, or may take integers for addresses."""
        if is_foreign(call):
            return True
        known = {*_PLAIN_DATA, *self.domains(call)}
        return any(
            name not in known and any(map(tensors.is_integer, tensors.leaves(argument)))
            for name, argument in call.named(call.inputs).items()
        )

    def may_crash_on_edges(self, call: Call) -> bool:
        """Only elementwise float arithmetic and views are sure to survive any value."""
        simple = torch.Tag.pointwise in getattr(call.target, "tags", ())
        if getattr(call.target, "is_view", False):
            return False
        return not simple or self.may_crash_eager(call) or any(map(tensors.is_integer, call.inputs))

    def confined_slots(self, call: Call) -> set[int]:
        """Inputs that must stay in their domain even among edge values: indices, and the user's."""
        arguments = call.named()
        users = {**self._user_domains.get(call.family, {}), **self._user_domains.get(call.op, {})}
        return {
            slot.index
            for name, domain in self.domains(call).items()
            for slot in tensors.leaves(arguments[name])
            if isinstance(slot, Slot)
            and (name in users or tensors.is_integer(call.inputs[slot.index]))
            and domain is not away_from_zero
        }

    def _ordinary(self, metadata: Any, sizes: Sizes) -> Any:
        if not isinstance(metadata, torch.Tensor):
            return sizes.evaluate(metadata)
        shape = [sizes.evaluate(size) for size in metadata.shape]
        if min(shape, default=0) < 0:
            raise ImpossibleSizes
        return ordinary(shape, metadata.dtype)


def is_foreign(call: Call) -> bool:
    """Whether it is a custom op or control flow, which run code that is not PyTorch's."""
    return call.family.split(".")[0] not in ("aten", "prims", "operator", "torch", "math", "onnx")


def ordinary(shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    """Standard normal floats, small integers, or fair coins, from the global generator."""
    if dtype == torch.bool:
        return torch.rand(shape) < 0.5
    if dtype.is_complex:
        return torch.view_as_complex(ordinary([*shape, 2], dtype.to_real()))
    if not dtype.is_floating_point:
        low = -_LARGEST_ORDINARY_INTEGER if dtype.is_signed else 0
        return torch.randint(low, _LARGEST_ORDINARY_INTEGER + 1, shape).to(dtype)
    count = math.prod(shape)
    if count <= _LARGEST_DRAWN_AFRESH:
        return torch.randn(shape, dtype=torch.float64).to(dtype)
    start = int(torch.randint(_POOL_SIZE, ()))
    window = _pool(dtype)[start : start + min(count, _POOL_SIZE)]
    return window.repeat(-(-count // _POOL_SIZE))[:count].view(shape)


def lay_out(value: Any, metadata: Any, sizes: Sizes) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    stride = [sizes.evaluate(step) for step in metadata.stride()]
    return tensors.with_strides(value, stride) if min(stride, default=0) >= 0 else value


def bytes_needed(call: Call, sizes: Sizes) -> int:
    return sizes.byte_size([call.inputs, call.select(call.output)])


@functools.cache
def _pool(dtype: torch.dtype) -> torch.Tensor:
    """Copying numbers is much faster than drawing them. Doubled, so any start has a full turn."""
    generator = torch.Generator().manual_seed(0)
    return torch.randn(_POOL_SIZE, dtype=torch.float64, generator=generator).to(dtype).repeat(2)
