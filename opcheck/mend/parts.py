"""The user's inputs in two parts: one to search on, and one to judge the result by."""

import itertools
from collections.abc import Iterator

from opcheck.inputs.cases import Cases
from opcheck.inputs.data.stream import Stream, bytes_of, lot_of
from opcheck.judge.case import Case
from opcheck.support.progress import OnProgress

_MOST_ROWS_SEARCHED = 500
_SHARE_OF_THE_MEMORY = 0.125
_BYTES_OF_A_CASE = 50_000


class Parts:
    """The first cases stay in memory, so that the reference answers them only once."""

    def __init__(self, memory_gb: float) -> None:
        self._room = _SHARE_OF_THE_MEMORY * memory_gb * 1e9
        self._kept: list[Case] = []
        self._whole: Stream | None = None
        self.searched: list[Case] = []
        self.is_split = False

    def stream(self, cases: Cases, progress: OnProgress) -> Stream:
        """At first of all the inputs. From then on, of those that no search is shown."""
        if self._whole is None:
            self._whole = Stream(self._keeping(cases), cases.reference, progress)
            return self._whole
        rest = itertools.islice(cases.user(), len(self._kept), None) if self._room < 0 else ()
        hidden = set(self.searched if self.is_split else ())
        unseen = itertools.chain((case for case in self._kept if case not in hidden), rest)
        return Stream(unseen, cases.reference, progress).judged_like(self._whole)

    def split(self) -> list[Case]:
        """Gives the part to search on. Too few inputs are not split."""
        if self._whole and not self.searched:
            self.is_split = self._whole.is_long and len(self._kept) > 1
            drawn = sorted(self._kept, key=lot_of)[: len(self._kept) // (1 + self.is_split)]
            before = itertools.accumulate((case.rows for case in drawn), initial=0)
            self.searched = [
                c for c, n in zip(drawn, before, strict=False) if n < _MOST_ROWS_SEARCHED
            ]
        return self.searched

    def _keeping(self, cases: Cases) -> Iterator[Case]:
        for case in cases.user():
            if self._room >= 0:
                self._kept.append(case)
                self._room -= bytes_of(self._kept[0], cases.reference) + _BYTES_OF_A_CASE
            yield case
