"""The user's cases with the reference's answers, a few at a time."""

import heapq
import random
from collections import deque
from collections.abc import Iterable, Iterator

import torch

from opcheck.judge import limits
from opcheck.judge.case import Case
from opcheck.models.reference import Reference
from opcheck.support.progress import STOPPABLE, OnProgress, no_progress

# Each chunk costs a fork, and is in memory as a whole. So is the sample.
_MOST_CASES, _MOST_BYTES, _MOST_SECONDS = 256, 32e6, 3.0
_MOST_SAMPLED = 1000


class Stream:
    """It can be read once. Ctrl-C ends it early."""

    def __init__(
        self,
        cases: Iterable[Case],
        reference: Reference,
        progress: OnProgress = no_progress,
        total: int | None = None,
    ) -> None:
        self._cases, self._reference = iter(cases), reference
        self._progress, self._total = progress, total
        self._waiting: deque[Case] = deque()
        self._sample: list[tuple[float, int, Case]] = []
        self.was_stopped = False
        self.head: list[Case] = []
        """The first few, which have their answers."""
        self.is_long = False
        """Whether there are enough to judge by."""
        if self._read(1):
            first = self._waiting[0]
            has_rows = first.has_rows_in(reference.expected(first))
            rows = first.rows if has_rows else 1
            while rows < limits.ENOUGH_INPUTS and self._read(1):
                rows += self._waiting[-1].rows if has_rows else 1
            self.is_long = rows >= limits.ENOUGH_INPUTS
            self.head = self._answered(list(self._waiting)[: self._affordable(first)])

    def judged_like(self, whole: "Stream | None") -> "Stream":
        """For a part of the inputs: the measure and the kind of verdict stay those of all."""
        if whole:
            self.head, self.is_long = whole.head, whole.is_long
        return self

    @property
    def sample(self) -> list[Case]:
        """Some from all over what has been read, in no order."""
        return [case for *_, case in sorted(self._sample, reverse=True)]

    def __iter__(self) -> Iterator[Case]:
        count, done, sampled = len(self.head), 0, 0
        while self._read(count - len(self._waiting)):
            chunk = [self._waiting.popleft() for _ in range(min(count, len(self._waiting)))]
            for case in self._answered(chunk):
                yield case
                position = case.sources[0].position
                heapq.heappush(self._sample, (-lot_of(case), position, case))
                sampled += bytes_of(case, self._reference)
                while self._sample[1:] and (sampled > _MOST_BYTES or self._sample[_MOST_SAMPLED:]):
                    sampled -= bytes_of(heapq.heappop(self._sample)[-1], self._reference)
                try:
                    self._progress(STOPPABLE, done := done + len(case.sources), self._total)
                except KeyboardInterrupt:
                    self.was_stopped = True
                    return
            seconds = sum(self._reference.answer(case).seconds for case in chunk) / len(chunk)
            count = min(*map(self._affordable, chunk), 1 + int(_MOST_SECONDS / (seconds or 1e-9)))

    def _read(self, count: int) -> bool:
        """Whether any are waiting afterwards. For a count of 1, whether one more is."""
        before = len(self._waiting)
        try:
            for _, case in zip(range(0 if self.was_stopped else count), self._cases, strict=False):
                self._waiting.append(case)
        except KeyboardInterrupt:
            self.was_stopped = True
        return len(self._waiting) > (0 if self.head else before)

    def _answered(self, cases: list[Case]) -> list[Case]:
        self._reference.prepare([case for case in cases if not self._reference.knows(case)])
        return cases

    def _affordable(self, like: Case) -> int:
        return min(_MOST_CASES, 1 + int(_MOST_BYTES / (1 + bytes_of(like, self._reference))))


def bytes_of(case: Case, reference: Reference) -> int:
    held = (*case.inputs, *reference.expected(case))
    return sum(each.nbytes for each in held if torch.is_tensor(each))


def lot_of(case: Case) -> float:
    """From 0 to 1, by its position alone: inputs are often sorted, or alternate."""
    return random.Random(case.sources[0].position).random()
