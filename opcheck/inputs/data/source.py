"""``Options.inputs`` as rows, whatever it was given as."""

import copy
import functools
import itertools
import os
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch
from torch.utils.data import DataLoader, Dataset

from opcheck.inputs.data import files
from opcheck.inputs.data.files import StoredRow, row_of
from opcheck.support.errors import InputError, root_cause

if TYPE_CHECKING:
    from opcheck.models.hub.pretrained import Pretrained

_MOST_AT_ONCE = 8


class Data:
    """It is read when it is needed, in opcheck's own process, so the user's generator stays new."""

    def __init__(self, source: Any, again: Callable[[], Any] | None = None) -> None:
        """``again`` gives a new source, if this one can be read only once."""
        self._source: Any = Path(source) if isinstance(source, str | os.PathLike) else source
        self._again, self._is_spent = again, False
        self._peeked: tuple[list[StoredRow], Iterator[StoredRow]] | None = None
        self.has_labels = isinstance(source, DataLoader | Dataset)
        """Whether an input set may well end in something that the model does not take."""
        self.pretrained: Pretrained | None = None
        """What makes tensors of texts, pictures and sounds."""
        self.adapt: Callable[[Any], Any] | None = None
        """From the whole model's keywords to those of the part that is being checked."""
        self.wants: Callable[[range, int], bool] | None = None
        """Where jobs share the inputs: whether these, run in such batches, are this one's."""
        self.is_share = False
        self.seed: int | None = None
        """Which makes a loader shuffle alike in all of them."""
        self.sums: Mapping[str, tuple[float, ...]] = {}
        """What those jobs have measured on all the inputs."""

    @classmethod
    def of(cls, inputs: Any) -> Self:
        return inputs if isinstance(inputs, cls) else cls(inputs)

    def but(self, **fields: Any) -> Self:
        vars(changed := copy.copy(self)).update(fields)
        return changed

    def __copy__(self) -> Self:
        vars(twin := object.__new__(type(self))).update(vars(self))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """For a process that is no fork. What cannot travel there goes by disk."""
        if isinstance(self._source, Iterator) or getattr(self._source, "num_workers", None):
            self.keep()
        return {**vars(self), "_peeked": None, "_folder": None}

    def __iter__(self) -> Iterator[Any]:
        """As input sets for another check. After ``keep``, a list of them stays small."""
        if isinstance(self._source, tuple) and not self.pretrained:
            return iter(self._source)
        return (replace(row, origin=self) for row in self.rows())

    @property
    def first(self) -> list[Any]:
        """A few input sets, where reading them again is sure to work."""
        is_lasting = isinstance(self._source, Path | list | tuple)
        return list(itertools.islice(self, _MOST_AT_ONCE)) if is_lasting else []

    @property
    def length(self) -> int | None:
        """The number of inputs, where that is known beforehand."""
        source = self._source.dataset if isinstance(self._source, DataLoader) else self._source
        if self.wants:
            return None
        if isinstance(source, Path):
            return len(files.listed(source)) if source.is_dir() else None
        return len(source) if isinstance(source, Sized) else None

    def peeking(self) -> Self:
        """Data of the first row alone, which the next reading of this one gives again."""
        rows = self.rows()
        first = list(itertools.islice(rows, 1))
        self._peeked = None if isinstance(self._source, Path) else (first, rows)
        return self.but(_source=first, _peeked=None)

    def rows(self, batch: int = 0) -> Iterator[StoredRow]:
        """``batch`` is the example's. An array of that many samples is one input set."""
        if isinstance(self._source, Path):
            return _never_empty(files.rows_in(self._source, max(batch, _MOST_AT_ONCE)))
        if self._peeked:
            peeked, self._peeked = self._peeked, None
            return itertools.chain(*peeked)
        is_list = isinstance(self._source, list | tuple)
        return self._items() if is_list else _never_empty(self._items())

    def keep(self) -> None:
        """From now on it gives the same rows each time, even if a loader shuffles."""
        if isinstance(self._source, Path | list | tuple):
            return
        self._folder = tempfile.TemporaryDirectory(prefix="opcheck-", ignore_cleanup_errors=True)
        rows, path = [], Path(self._folder.name, "rows")
        with path.open("wb") as spool, torch.random.fork_rng([]):
            for row in self.rows():
                read = functools.partial(_unpickled, path, spool.tell())
                rows.append(StoredRow(read, row.name, row.is_batch))
                pickle.dump(row.read(), spool)
        self._source = rows

    def _items(self) -> Iterator[StoredRow]:
        source, count = self._source, 0
        if self.seed is not None:
            torch.default_generator.manual_seed(self.seed)
        if isinstance(source, Iterator) and self._is_spent:
            source = self._again() if self._again else ()
        self._is_spent = True
        is_batch = isinstance(source, DataLoader) and source.batch_sampler is not None
        try:
            for item in source:
                yield item if isinstance(item, StoredRow) else row_of(item, is_batch=is_batch)
                count += 1
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"Reading input set {count} raises {root_cause(error)}") from error


def _never_empty(rows: Iterable[StoredRow]) -> Iterator[StoredRow]:
    row = None
    for row in rows:
        yield row
    if row is None:
        raise InputError("The inputs are empty. A generator can be read only once.")


def _unpickled(path: Path, offset: int) -> Any:
    with path.open("rb") as spool:
        spool.seek(offset)
        return pickle.load(spool)
