"""The very instruction of the model's code at which a capture stopped, or assumed a size."""

import dis
import itertools
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType, FrameType, TracebackType
from typing import Any

import numpy

from opcheck.exporter.observed import Guard, observing
from opcheck.fx import source
from opcheck.mend.rewrites.sources import codes_in, functions_in
from opcheck.mend.rewrites.text import Position
from opcheck.support.errors import causes

_NUMPY = os.path.dirname(numpy.__file__) + os.sep


@dataclass(frozen=True)
class CodeSite:
    code: CodeType
    names: Mapping[str, Any] = field(compare=False)
    """Its globals."""
    operation: str
    start: Position
    end: Position

    @property
    def is_inline(self) -> bool:
        """In a lambda or a comprehension."""
        return self.code.co_name.startswith("<")


@dataclass(frozen=True)
class Stop:
    """An error or a guard."""

    sites: tuple[CodeSite, ...]
    """Innermost first."""
    error: BaseException | None = None
    guard: Guard | None = None
    is_test: bool = False
    """Whether the guard comes of the model's own question, rather than of an op."""
    called: str = ""
    """The name of torch's function that made the guard."""


def stops_of(capture: Callable[[], object], inputs: Sequence[Any]) -> list[Stop]:
    """The guards in their order, then the error if there is one."""
    stops = []

    class Noting(list[Guard]):
        def append(self, guard: Guard) -> None:
            frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
            inner = list(itertools.takewhile(lambda frame: not _is_own(frame), frames))
            asked = inner[-1].f_code.co_name in ("__bool__", "compared")
            sites = _sites((frame, frame.f_lasti) for frame in frames[: len(inner) + 3])
            modes = (f.f_locals for f in inner[::-1] if f.f_code.co_name == "__torch_function__")
            called = getattr(next(modes, {}).get("func"), "__name__", "").lstrip("_")
            stops.append(Stop(sites, guard=guard, is_test=asked, called=called))

    with observing(inputs) as seen:
        seen.guards = Noting()
        try:
            capture()
        except Exception as error:
            found = ((_sites(_frames(each.__traceback__)), each) for each in causes(error))
            own = next((pair for pair in found if pair[0]), None)
            stops += [Stop(*own)] if own else [*_calls_at(error), Stop((), error)]
    return stops


def _calls_at(error: Exception) -> Iterator[Stop]:
    """Of an error in decomposition, only the line is known."""
    line = source.location_of_error(error)
    for function in functions_in(line.path) if line else ():
        for code in (function.__code__, *codes_in(function.__code__)):
            for each in dis.get_instructions(code):
                site = _site(code, function.__globals__, each)
                if line and each.opname.startswith("CALL") and site.start[0] == line.line:
                    yield Stop((site,), error)


def _frames(entry: TracebackType | None) -> Iterator[tuple[FrameType, int]]:
    if entry:
        yield from _frames(entry.tb_next)
        yield entry.tb_frame, entry.tb_lasti


def _is_own(frame: FrameType) -> bool:
    place = source.location_at(frame, frame.f_code.co_firstlineno)
    return source.own_line([place]) is not None and not place.path.startswith(_NUMPY)


def _sites(frames: Iterable[tuple[FrameType, int]]) -> tuple[CodeSite, ...]:
    sites = []
    for frame, offset in frames:
        if _is_own(frame):
            *_, last = (
                each for each in dis.get_instructions(frame.f_code) if each.offset <= offset
            )
            sites.append(_site(frame.f_code, frame.f_globals, last))
    return tuple(sites)


def _site(code: CodeType, names: Mapping[str, Any], instruction: dis.Instruction) -> CodeSite:
    line, end_line, column, end_column = (each or 0 for each in instruction.positions or [0] * 4)
    return CodeSite(code, names, instruction.opname, (line, column), (end_line, end_column))
