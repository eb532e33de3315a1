"""Every value that the reference computed on one set of inputs, and how near an array is to one."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property

import numpy as np

from opcheck.judge import limits
from opcheck.judge.nearness import error_against, masked_in
from opcheck.onnx_graph.arrays import as_float, is_float
from opcheck.results.base import Location
from opcheck.runtimes.protocol import Array

_SAMPLED = 128
_MOST_NEARBY = 160
_MOST_BETWEEN = 96


@dataclass(eq=False)
class Entry:
    """One value of the reference: an input, a weight, or an output of an op."""

    value: Array
    op: str = ""
    inputs: Sequence["Entry"] = ()
    module: str = ""
    location: Location | None = None
    key: Hashable = None
    """How the reference finds it again."""
    weight: str = ""
    """The name of the stored tensor that it is, or is a view of."""
    reach: int = 0
    """One bit for each of the model's inputs whose values it follows."""
    index: int = 0
    readers: list["Entry"] = field(default_factory=list)
    forms: list["Entry"] = field(default_factory=list)
    """The entries with the same elements in the same order, such as reshapes. Earliest first."""

    @cached_property
    def root(self) -> "Entry":
        return self.forms[0] if self.forms else self

    @cached_property
    def is_layer(self) -> bool:
        return any(each.weight and each.value.ndim > 1 for each in self.inputs)

    @cached_property
    def sample(self) -> Array:
        return sample_of(self.value)

    @cached_property
    def masked(self) -> Array | None:
        return masked_in(self.value)

    def error_of(self, array: Array) -> float:
        return error_against(array, self.value, self.masked)


class Trace:
    """The entries in the order of their making, with the edges between them."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.inputs: dict[int, Entry] = {}
        """By the position of the input."""
        self.outputs: list[Entry] = []
        self._pools: dict[tuple[int, bool], list[Entry]] = defaultdict(list)
        self._samples: dict[tuple[int, bool], Array] = {}

    def add(self, entry: Entry) -> Entry:
        entry.index = len(self.entries)
        self.entries.append(entry)
        for each in entry.inputs:
            each.readers.append(entry)
        twin = next((each for each in entry.inputs if _same_elements(entry, each)), None)
        entry.forms = twin.forms if twin else []
        entry.forms.append(entry)
        if not twin and not entry.weight and entry.value.size:
            self._pools[entry.value.size, is_float(entry.value)].append(entry)
        return entry

    def alike(self, array: Array) -> dict[Entry, float]:
        """The roots with as many elements, and an estimate of the array's error against each."""
        key = array.size, is_float(array)
        if not (pool := self._pools.get(key)):
            return {}
        if key not in self._samples:
            self._samples[key] = np.stack([entry.sample for entry in pool])
        samples = self._samples[key]
        errors = np.linalg.norm(samples - sample_of(array), axis=1)
        errors /= np.linalg.norm(samples, axis=1) + 1e-300
        return dict(zip(pool, errors.tolist(), strict=True))


def nearby(sources: Iterable[Entry]) -> dict[Entry, int]:
    """The roots that follow from the sources, with the number of ops on the shortest way."""
    distances = dict.fromkeys((source.root for source in sources), 0)
    for root in (found := list(distances)):
        if len(found) > _MOST_NEARBY + len(root.forms):
            break
        for reader in (reader for form in root.forms for reader in form.readers):
            if reader.root not in distances:
                distances[reader.root] = distances[root] + 1
                found.append(reader.root)
    return distances


def between(known: Collection[Entry], end: Entry) -> list[Entry]:
    """In order, the ops that compute ``end`` from the known roots."""
    found = [end]
    for entry in found:
        fresh = (each for each in entry.inputs if each.root not in known and not each.weight)
        found += [each for each in dict.fromkeys(fresh) if each.op and each not in found]
        if len(found) > _MOST_BETWEEN:
            break
    return sorted(found, key=lambda entry: entry.index)


def layers_before(end: Entry, known: Collection[Entry]) -> int:
    """How many ops with weights lie between the known roots and this one."""
    return sum(op.is_layer and bool(op.reach) for op in between(known, end))


def is_distinctive(array: Array) -> bool:
    """Whether it could not be equal to an unrelated value by chance."""
    if array.size < 2:
        return is_float(array) and array.size == 1 and float(array.flat[0]) % 1 != 0
    distinct = len(np.unique(sample_of(array)))
    if not is_float(array):
        return distinct > 3
    return distinct > 2 or bool((as_float(array) % 1).any() and array.min() != array.max())


def sample_of(array: Array) -> Array:
    picked = array.flat[_positions(array.size)].astype(np.float64)
    return np.asarray(np.nan_to_num(picked).clip(limits.ROUNDED_MASK, 1e30))


@cache
def _positions(size: int) -> Array:
    if size <= _SAMPLED:
        return np.arange(size)
    return np.sort(np.random.default_rng(0).integers(size, size=_SAMPLED))


def _same_elements(entry: Entry, source: Entry) -> bool:
    if entry.weight or source.weight or entry.value.size != source.value.size:
        return False
    if is_float(entry.value) != is_float(source.value) or bool(entry.reach) != bool(source.reach):
        return False
    return np.array_equal(entry.sample, source.sample) and np.array_equal(
        entry.value.reshape(-1), source.value.reshape(-1)
    )
