"""What is right: the model that another one is held against."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from opcheck.judge import limits
from opcheck.judge.case import Case, Inputs, Origin, Outputs
from opcheck.judge.outcome import Differs
from opcheck.models.habits import Habits
from opcheck.models.loop import Course, Step
from opcheck.models.trace import Entry, Trace
from opcheck.runtimes.protocol import Array
from opcheck.support.errors import InputError

Disturbed = Callable[[Mapping[Entry, Array]], list[Tensor]]
"""Gives the outputs of a run in which these errors were added to these values."""
Recipe = tuple[Any, ...]
"""A top-level function that makes cases of the example, and its further arguments."""


class Answer(NamedTuple):
    """The reference's outputs on one set of inputs, or why it has none, and what they cost."""

    outputs: Outputs | Differs
    seconds: float = 0.0
    nudged: Outputs | None = None
    """What ``Reference.nudged`` gives, if there was time to work that out ahead."""


class Reference(ABC):
    """A ``Model`` that decides which inputs are valid. Every run starts from the same state."""

    example: list[Any]
    input_names: list[str]
    """A name is empty where there is none."""
    rounds_over_steps = False
    """Whether it has ``perturbed_steps``."""

    def __init__(self) -> None:
        self.caveats: list[str] = []
        self._answers: WeakKeyDictionary[Case, Answer] = WeakKeyDictionary()
        self._example_trace: Trace | None = None

    def run(self, inputs: Inputs) -> Outputs | Differs:
        return self._answer_each([inputs], "real", None)[0].outputs

    def prepare(self, cases: Sequence[Case], recipe: Recipe | None = None) -> None:
        """Answer several of one origin at once. With their recipe, that may be done already."""
        if cases:
            answers = self._answer_each([case.inputs for case in cases], cases[0].origin, recipe)
            self._answers.update(zip(cases, answers, strict=True))

    def knows(self, case: Case) -> bool:
        return case in self._answers

    def answer(self, case: Case) -> Answer:
        if case not in self._answers:
            self.prepare([case])
        return self._answers[case]

    def remember(self, case: Case, outputs: Outputs) -> None:
        """Of a step, which ``follow`` has answered. For several steps, they are the last one's."""
        self._answers[case] = Answer(outputs)

    def follow(self, course: Course) -> Iterator[Step]:
        """Each call, with its own state, until the course ends or it has no answer."""
        inputs: Inputs | None = course.first
        number = course.start
        while inputs is not None and number < course.count:
            steps, inputs = self._some_steps(course, inputs, number)
            number += len(steps)
            while steps:
                yield steps.pop(0)

    def _some_steps(
        self, course: Course, inputs: Inputs, number: int
    ) -> tuple[list[Step], Inputs | None]:
        def run(inputs: Inputs) -> Outputs | None:
            return None if isinstance(outputs := self.run(inputs), Differs) else outputs

        return course.followed(run, inputs, number, limits.STEP_BYTES)

    def perturbed_steps(
        self, steps: Sequence[Inputs], computed_in: torch.dtype | None = None
    ) -> Iterable[Outputs]:
        """The last step's outputs, of runs that round in other ways from the first step on."""
        return ()

    def accepted(self, case: Case) -> Outputs | None:
        """Only the reference's own exception means that made-up inputs are not for it."""
        if not isinstance(outputs := self.answer(case).outputs, Differs):
            return outputs
        if not outputs.quoted_error and case.origin != "unusual":
            self.caveats.append(f"The model gave no answer with {case.trigger}: {outputs.detail}.")
        return None

    def expected(self, case: Case) -> Outputs:
        """Raises ``InputError`` if the reference does not accept the case."""
        if isinstance(outputs := self.answer(case).outputs, Differs):
            name = case.trigger[:1].upper() + case.trigger[1:] or "The example inputs"
            cause = outputs.quoted_error or outputs.detail
            raise InputError(f"{name}: the model itself raises {cause}")
        return outputs

    @abstractmethod
    def _answer_each(
        self, sets: Sequence[Inputs], origin: Origin, recipe: Recipe | None
    ) -> list[Answer]:
        """Made-up inputs get limited time and memory."""

    @property
    @abstractmethod
    def output_names(self) -> list[str]: ...

    @property
    @abstractmethod
    def habits(self) -> Habits: ...

    def share_noise(self) -> None:  # noqa: B027
        """From now on, take the shared noise for random numbers. Graphs and files always do."""

    @property
    @abstractmethod
    def laws(self) -> set[str]:
        """The laws of the shared noise that it draws from, and the ops that have their own."""

    @abstractmethod
    def draw(self, inputs: Inputs, seed: int) -> Outputs:
        """A run with other random numbers."""

    def nudged(self, case: Case) -> Iterable[Outputs]:
        """At most one run that rounds in another way, and costs no more than a plain one."""
        return ()

    @abstractmethod
    def perturbed(
        self, inputs: Inputs, computed_in: torch.dtype | None = None
    ) -> Iterable[Outputs]:
        """The outputs of runs that round in other ways, perhaps as a narrower type would."""

    @abstractmethod
    def leaves_of(self, input_set: Any) -> list[Any]:
        """One of the user's input sets. Raises ``InputError`` if it does not fit."""

    def trace(self, inputs: Inputs, errors: Mapping[Entry, Array] | None = None) -> Trace:
        """Every value that it computes, with errors added to those of an earlier trace."""
        if errors or inputs is not self.example:
            return self._record(inputs, errors or {})
        self._example_trace = self._example_trace or self._record(inputs, {})
        return self._example_trace

    @abstractmethod
    def _record(self, inputs: Inputs, errors: Mapping[Entry, Array]) -> Trace: ...

    @abstractmethod
    def disturbed(self, inputs: Inputs, entries: Collection[Entry]) -> Disturbed: ...

    @abstractmethod
    def weights_like(self, shape: Sequence[int]) -> Iterable[Array]:
        """The stored tensors of this shape, or with more rows."""

    def weight(self, entry: Entry) -> Array:
        """The values of a stored tensor in a trace."""
        return entry.value


def extends(shape: Sequence[int], shorter: Sequence[int]) -> bool:
    return len(shape) > 0 and list(shape[1:]) == list(shorter[1:]) and shape[0] >= shorter[0]
