"""The runs of several calls that a model with state is tried on."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from opcheck.config.options import Options
from opcheck.fx import tensors
from opcheck.inputs.clues import Clues
from opcheck.inputs.state import Ends, loop_of
from opcheck.judge import limits
from opcheck.judge.case import Case, Inputs
from opcheck.models.habits import Habits
from opcheck.models.loop import Course, Loop, drawn_like

PADDED = "in a batch that is padded on the left"

_A_SPAN = re.compile(r"window|chunk|max_(position|distance|seq|len|target)|n_positions|block_size")
_LEAST_SPAN = 4


class Courses:
    """The plain run comes first. There is none for a model without state."""

    def __init__(self, clues: Clues, example: Case, ends: Ends, options: Options) -> None:
        self._clues, self._reference, self._example = clues, clues.reference, example
        self._options, self.ends = options, ends
        self.caveats: list[str] = []

    @cached_property
    def loop(self) -> Loop | None:
        clues, outputs = self._clues, self._reference.expected(self._example)
        how = clues.axes, self._options.state, not clues.is_lossy
        return loop_of(self._reference, outputs, self.ends, *how)

    def __iter__(self) -> Iterator[Course]:
        if self.loop is None or not (plain := self._plain(self.loop)):
            return
        yield plain
        if "shapes" in self._options.probes and plain.count > 1:
            yield from self._padded(plain)
            yield from self._past_spans(plain)

    def texts(self, row: int, *parts: Sequence[int]) -> tuple[str, ...]:
        """Some tokens of this row of the batch as text, where there is a tokenizer."""
        return ()

    def _plain(self, loop: Loop) -> Course | None:
        """From the empty state, else from zeros, else from the example's: whichever goes on."""
        options = self._options
        # With an empty past, the example does not tell whether a mask covers the past.
        loops = [loop, replace(loop, masks=())][
            : 1 + bool(loop.masks and not loop.seen(loop.example))
        ]
        for each in loops:
            for first in self._starts(each):
                course = Course(
                    each, first, options.steps, "", 0, options.seed, self._clues.is_lossy
                )
                if self._goes_on(course):
                    return course
        if options.state or loop.past:
            self.caveats.append(
                "The model's state was not fed back, since a second call would not fit its declared"
                " sizes, or raises in the reference."
            )
        return None

    def _starts(self, loop: Loop) -> Iterator[Inputs]:
        example, state = loop.example, loop.links.values()
        if loop.data is not None and any(example[at].any() for at in state):
            zeros = [torch.zeros_like(v) if at in state else v for at, v in enumerate(example)]
            if loop.past:
                emptied = [self._emptied(at, v, loop) for at, v in enumerate(zeros)]
                yield self._opened(loop, emptied, example[loop.data])
            yield zeros if loop.past else self._opened(loop, zeros, example[loop.data])
        yield example

    def _emptied(self, at: int, value: Tensor, loop: Loop) -> Tensor:
        """Each cache that is as long as the past, whatever its layout."""
        assert loop.past
        seen = loop.seen(loop.example)
        axes = [axis for leaf, axis in loop.dynamic if leaf == at and value.shape[axis] == seen]
        if at not in loop.links.values() or not axes:
            return value
        return value.narrow(loop.past[1] if loop.past[1] in axes else axes[-1], 0, 0).clone()

    def _opened(self, loop: Loop, inputs: Inputs, data: Tensor, padded: int = 0) -> Inputs:
        length = 1 if loop.axis is None else data.shape[loop.axis]
        padding = torch.ones(len(data) if data.ndim else 1, length, dtype=torch.bool)
        padding[-1, :padded] = False
        return loop.with_data(inputs, data, padding)

    def _goes_on(self, course: Course, calls: int = 2) -> bool:
        loop, calls = course.loop, min(calls, course.count - course.start)
        steps = list(self._reference.follow(replace(course, count=course.start + calls)))
        # A mask that is too long may be broadcast, in place of an error.
        return len(steps) == calls and all(
            len(step.outputs) == len(steps[0].outputs)
            and step.outputs[output].shape[loop.past[1]]
            <= loop.seen(step.inputs) + loop.length(step.inputs)
            for step in steps
            for output, at in loop.links.items()
            if loop.past and loop.masks and at == loop.past[0]
        )

    def _padded(self, plain: Course) -> Iterator[Course]:
        loop, first = plain.loop, list(plain.first)
        has_mask = any(first[at].ndim == 2 for at in loop.masks)
        if not has_mask or loop.data is None or loop.seen(first) or loop.length(first) < 2:
            return
        axes = self._clues.axes.axes
        batch = {a.size for a in axes if a.axis == 0 and a.leaf in (loop.data, *loop.masks)}
        for each in axes if len(first[loop.data]) == 1 else ():
            is_batch = each.size in batch or (each.axis == 0 and len(first[each.leaf]) == 1)
            if each.axis is not None and is_batch:
                first[each.leaf] = first[each.leaf].repeat_interleave(2, each.axis)
        inputs = self._opened(loop, first, first[loop.data], max(1, loop.length(first) // 3))
        yield replace(plain, first=inputs, trigger=PADDED, count=min(plain.count, limits.FEW_STEPS))

    def _past_spans(self, plain: Course) -> Iterator[Course]:
        loop, first = plain.loop, plain.first
        if loop.data is None:
            return
        data, length = loop.data, loop.length(first)
        is_text = tensors.is_integer(first[data]) and loop.allows(1)
        reach = loop.seen(first) + length + (plain.count - 1) * (1 if is_text else length)

        def opened(size: int) -> Inputs:
            shape = [*first[data].shape]
            shape[loop.axis or 0] = size
            generator = torch.Generator().manual_seed(size)
            return self._opened(
                loop, first, drawn_like(first[data], shape, generator, plain.is_gentle)
            )

        if loop.axis is not None and not loop.seen(first) and loop.allows(length + 1):
            yield from self._after_long_starts(plain, length, reach, opened)
            return
        seconds = self._reference.answer(self._example).seconds
        most = min(limits.MOST_STEPS, limits.LONG_RUN_SECONDS / max(seconds, 1e-9))
        spans = [span for span in self._spans() if span >= min(reach, plain.count)]
        # A span may count calls, or what they bring.
        counts = [span if span < most else span // length for span in spans]
        if (count := max((n for n in counts if n < most), default=0)) >= plain.count - 2:
            count += limits.FEW_STEPS
            yield replace(plain, count=count, trigger=f"of a run of {count}")
        self._untried([span for span, n in zip(spans, counts, strict=True) if n >= most])

    def _after_long_starts(
        self, plain: Course, length: int, reach: int, opened: Callable[[int], Inputs]
    ) -> Iterator[Course]:
        """Steps that cross each span, and a first call that is longer than all of them."""
        answer = self._reference.answer(self._example)
        size = tensors.byte_size(self._reference.expected(self._example))
        meant = {*self._configured, *(n for each in self._habits for n in each.bounds)}

        def is_affordable(span: int) -> bool:
            # Most numbers that it slices by are widths.
            seconds, most_bytes = limits.AIMED_BUDGET if span in meant else limits.FAR_BUDGET
            growth = span / max(length, limits.TOKENS_FOR_FREE)
            is_quick = answer.seconds * growth**limits.COST_EXPONENT <= seconds
            return is_quick and size * span / length <= most_bytes

        spans = self._spans()
        self._untried([span for span in spans if not is_affordable(span)])
        spans = [span for span in spans if is_affordable(span)]
        beyond = [span for span in spans if span >= reach - 1 and plain.count > 1]
        for span in sorted({*beyond[: limits.MOST_SPANS - 1], *beyond[-1:]}):
            trigger = f"after a first call of length {span - 3}"
            count = plain.start + limits.FEW_STEPS
            yield replace(plain, first=opened(span - 3), trigger=trigger, count=count)
        # The last span may be the end of a table.
        for span in [span for span in reversed(spans) if span >= length][:2]:
            trigger = f"after a first call of length {span + 3}"
            course = replace(
                plain,
                first=opened(span + 3),
                trigger=trigger,
                count=min(plain.count, plain.start + 2),
            )
            if self._goes_on(course, 1):
                yield course
                return

    def _spans(self) -> list[int]:
        """The windows, chunks and tables that the model, its config or the file holds."""
        found = itertools.chain(
            self._configured, *(each.bounds | each.cuts for each in self._habits)
        )
        return sorted({span for span in found if span > _LEAST_SPAN})

    @cached_property
    def _habits(self) -> list[Habits]:
        return self._clues.habits()

    @cached_property
    def _configured(self) -> dict[int, str]:
        model = getattr(self._reference, "model", None)
        modules = list(model.modules()) if model else []
        configs = {id(c): c for m in modules if hasattr(c := getattr(m, "config", 0), "__dict__")}
        fields = [item for each in (*configs.values(), *modules) for item in vars(each).items()]
        fields += [item for _, each in fields if type(each) is dict for item in each.items()]
        numbers = ((str(name), n) for name, n in reversed(fields) if type(n) is int)
        return {n: name for name, n in numbers if _A_SPAN.search(name)}

    def _untried(self, spans: Sequence[int]) -> None:
        if named := [f"{self._configured[n]} = {n}" for n in spans if n in self._configured]:
            self.caveats.append(f"No run goes past {', '.join(named)}, which would cost too much.")
