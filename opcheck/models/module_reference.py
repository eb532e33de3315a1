"""A module or a program as the reference, run in eager mode."""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from opcheck.config.options import Options
from opcheck.exporter.private import pytree
from opcheck.exporter.steps import Arguments, split_arguments
from opcheck.fx import containers, tensors
from opcheck.fx.program import Program
from opcheck.isolation.link import Died
from opcheck.isolation.snapshot import Copies, Unchanged, Unchanging
from opcheck.judge import limits
from opcheck.judge.case import Case, Inputs, Origin, Outputs
from opcheck.judge.outcome import Differs
from opcheck.models.as_modules import Decomposed, Interpreted
from opcheck.models.habits import Habits, habits_of
from opcheck.models.loop import Course, Step, resolved
from opcheck.models.model import TIMES_NODE_TIMEOUT
from opcheck.models.module_runs import Conditions, FirstCalls, ModuleRunner, Rejected, path_name
from opcheck.models.recording import Injector, Recorder, Recording
from opcheck.models.reference import Answer, Disturbed, Recipe, Reference, extends
from opcheck.models.trace import Entry, Trace
from opcheck.results import rules
from opcheck.runtimes.protocol import Array
from opcheck.support.errors import InputError

_COPIES_BETWEEN_PROCESSES = 4


def _numbers(leaves: Sequence[Any]) -> list[Tensor]:
    return [torch.as_tensor(leaf) for leaf in leaves if isinstance(leaf, Tensor | int | float)]


class ModuleReference(Reference):
    """Each run is on a fresh copy of the module."""

    rounds_over_steps = True

    def __init__(
        self,
        model: torch.nn.Module,
        arguments: Arguments,
        options: Options,
        unchanged: Unchanged | None = None,
        select: Callable[[Sequence[Any]], Outputs] = _numbers,
    ) -> None:
        """``select`` picks the outputs that count from the leaves that the module returns."""
        super().__init__()
        self.model, self.select = model, select
        self.exportable = model.program if isinstance(model, Interpreted) else model
        self.example, self._structure = pytree.tree_flatten(arguments)
        self._options = options
        paths = [path for path, _ in pytree.tree_flatten_with_path(arguments)[0]]
        self.input_names = [_input_name(self.exportable, path) for path in paths]
        self._keywords = list(arguments[1])
        self._unchanged = unchanged or Copies(ModuleRunner(model, arguments))
        self._conditions = Conditions.FROZEN
        self._shares_noise = False

    @classmethod
    def of_program(cls, program: Program, arguments: Arguments, options: Options) -> Self:
        """A graph as its own reference, which cannot show a fault of capture."""
        model = Decomposed(program)
        return cls(model, arguments, options, Unchanging(ModuleRunner(model, arguments)), list)

    @classmethod
    def for_a_file(cls, model: Any, args: Any, kwargs: Any, options: Options) -> Self:
        """Only in a process of opcheck's own: it puts the module in eval mode."""
        training = []
        if isinstance(model, torch.export.ExportedProgram):
            args, kwargs = _program_arguments(model, args, kwargs)
            model = Interpreted(model.module())
        elif training := [each for each in model.modules() if getattr(each, "training", False)]:
            model.eval()
        if not tensors.has_data([*model.parameters(), *model.buffers()]):
            raise InputError("The reference has no weights, so there is nothing to compare with.")
        _look_into(arguments := split_arguments(args, kwargs))
        reference = cls(model, arguments, options)
        if any(map(_heeds_the_mode, training)):
            reference.caveats.append(
                "The module is in training mode. It was compared in eval mode."
            )
        with contextlib.suppress(Rejected):  # It may run only with gradients.
            for kind in reference.call(ModuleRunner.apply, reference.example, _holders_returned):
                containers.register(kind)
        return reference

    @property
    def is_the_module(self) -> bool:
        return self.exportable is self.model and not isinstance(self.model, Decomposed)

    @cached_property
    def first_calls(self) -> FirstCalls:
        """Also finds the conditions under which the module runs. Raises ``Rejected`` if none do."""
        errors = []
        on_cpu = all(
            t.is_cpu for t in tensors.tensors_in([*self.example, *self.model.parameters()])
        )
        for self._conditions in list(Conditions)[: 2 if on_cpu else None]:
            try:
                calls: FirstCalls = self.call(ModuleRunner.first_calls)
            except Rejected as error:
                errors.append(error)
            else:
                return calls
        raise errors[-1]

    @cached_property
    def output_names(self) -> list[str]:
        names, count = self.first_calls.names, len(self.select(self.first_calls.outputs))
        return names if len(names) == count else [""] * count

    @cached_property
    def habits(self) -> Habits:
        with contextlib.suppress(Rejected):
            habits: Habits = self.call(ModuleRunner.apply, self.example, habits_of)
            return habits
        return Habits()

    def share_noise(self) -> None:
        if not self._shares_noise:
            self._shares_noise = True
            self._answers.clear()
            self._example_trace = None
            vars(self).pop("first_calls", None)

    @cached_property
    def laws(self) -> set[str]:
        with contextlib.suppress(Rejected):
            assert self.first_calls
            laws: set[str] = self.call(ModuleRunner.laws)
            return laws
        return set()

    def call(self, *request: Any, origin: Origin = "real") -> Any:
        """Call a function that takes a ``ModuleRunner`` and the conditions first."""
        if origin != "real" and self._conditions == Conditions.ON_ITS_DEVICE:
            raise Rejected("a bad made-up index would poison the GPU's context")
        # An unusual value may keep a loop going for ever, and there are many of them.
        seconds = self._options.timeout * (1 if origin == "unusual" else TIMES_NODE_TIMEOUT)
        bounds = None if origin == "real" else (seconds, self._options.memory_limit_gb)
        if self._shares_noise:
            request = (ModuleRunner.with_same_noise, *request)
        return self._unchanged.call(request[0], self._conditions, *request[1:], limits=bounds)

    def draw(self, inputs: Inputs, seed: int) -> Outputs:
        return self.select(self.call(ModuleRunner.seeded, inputs, seed))

    def nudged(self, case: Case) -> Iterator[Outputs]:
        if self.knows(case) and (ahead := self.answer(case).nudged):
            yield ahead
        elif len(case.steps) == 1:
            with contextlib.suppress(Rejected):
                yield self.select(self.call(ModuleRunner.nudged, case.inputs))

    def perturbed(
        self, inputs: Inputs, computed_in: torch.dtype | None = None
    ) -> Iterator[Outputs]:
        for number in range(limits.DISTURBED_RUNS):
            with contextlib.suppress(Rejected):
                yield self.select(self.call(ModuleRunner.disturbed, inputs, number, computed_in))

    def perturbed_steps(
        self, steps: Sequence[Inputs], computed_in: torch.dtype | None = None
    ) -> Iterator[Outputs]:
        for number in range(limits.DISTURBED_RUNS):
            with contextlib.suppress(Rejected):
                yield self.call(_disturbed_steps, self._counted, steps, number, computed_in)

    def _some_steps(
        self, course: Course, inputs: Inputs, number: int
    ) -> tuple[list[Step], Inputs | None]:
        with contextlib.suppress(Rejected, Died, MemoryError):
            request = _follow, self._counted, course, inputs, number
            found: tuple[list[Step], Inputs | None] = self.call(*request, origin="derived")
            return found
        return [], None

    @cached_property
    def _counted(self) -> list[int]:
        """``select`` as plain data, for another process. Empty for all the numbers."""
        count = len(self.first_calls.outputs)
        return [] if self.select is _numbers else self.select(range(count))

    def arguments(self, inputs: Inputs) -> Arguments:
        arguments: Arguments = pytree.tree_unflatten(inputs, self._structure)
        return arguments

    def leaves_of(self, input_set: Any) -> list[Any]:
        """It is like ``args``, or a dict of keywords or of the leaves' names."""
        if isinstance(input_set, Mapping) and input_set.keys() == set(self.input_names):
            return [input_set[name] for name in self.input_names]
        listed = isinstance(input_set, tuple | list)
        args, kwargs = split_arguments(input_set if listed else (input_set,))
        ordered = {key: kwargs[key] for key in (*self._keywords, *kwargs) if key in kwargs}
        leaves, structure = pytree.tree_flatten((args, ordered))
        if structure != self._structure:
            example = self.arguments(self.example)
            raise InputError(
                f"it has {len(args)} positional arguments and the keywords {list(kwargs)}, where"
                f" the example has {len(example[0])} and {self._keywords}, or it nests differently"
            )
        return leaves

    def _record(self, inputs: Inputs, errors: Mapping[Entry, Array]) -> Trace:
        by_key = {entry.key: error for entry, error in errors.items()}
        # Only the example may take the whole limit: a far size must not exhaust the machine.
        copies = 1 if inputs is self.example else _COPIES_BETWEEN_PROCESSES
        most_bytes = self._options.memory_limit_gb * 1e9 / copies
        recording: Recording = self.call(_recording, inputs, most_bytes, by_key)
        return recording.as_trace(_weights(self.model))

    def disturbed(self, inputs: Inputs, entries: Collection[Entry]) -> Disturbed:
        def run(errors: Mapping[Entry, Array]) -> list[Tensor]:
            by_key = {entry.key: error for entry, error in errors.items()}
            return _numbers(self.call(_run_with_errors, inputs, by_key))

        return run

    def weights_like(self, shape: Sequence[int]) -> Iterable[Array]:
        held = _weights(self.model).values()
        return (tensors.to_array(each) for each in held if extends(each.shape, shape))

    def _answer_each(
        self, sets: Sequence[Inputs], origin: Origin, recipe: Recipe | None
    ) -> list[Answer]:
        recipe = None if self._shares_noise else recipe  # Its own draws must stay random.
        try:
            calls = self.first_calls
            if len(sets) == 1 and sets[0] is self.example:
                return [self._selected(Answer(calls.outputs, calls.seconds, calls.nudged))]
            # Only a module that keeps no state can do all of them on one copy.
            if len(sets) == 1 or (calls.again is None and not calls.changed):
                how = (
                    (ModuleRunner.run_recipe, *recipe) if recipe else (ModuleRunner.run_each, sets)
                )
                return list(map(self._selected, self.call(*how, origin=origin)))
        except Rejected as error:
            return [Answer(error.difference)] * len(sets)
        except (Died, MemoryError) as error:
            if origin == "real":
                raise
            if len(sets) == 1:
                cause = str(error) or "it ran out of memory"
                return [Answer(Differs(rules.CRASH, "gives no answer in PyTorch", cause))]
        return [self._answer_each([inputs], origin, None)[0] for inputs in sets]

    def _selected(self, answer: Answer) -> Answer:
        outputs, seconds, nudged = answer
        if isinstance(outputs, Differs):
            return answer
        return Answer(self.select(outputs), seconds, nudged and self.select(nudged))


def _heeds_the_mode(module: torch.nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule):
        return False
    code = getattr(module.forward, "__code__", None)
    return "training" in getattr(code, "co_names", ())


def _picked(returned: Sequence[Any], counted: Sequence[int]) -> Outputs:
    return [returned[at] for at in counted] or _numbers(returned)


def _follow(
    runner: ModuleRunner,
    conditions: Conditions,
    counted: Sequence[int],
    course: Course,
    *start: Any,
) -> tuple[list[Step], Inputs | None]:
    def run(inputs: Inputs) -> Outputs | None:
        with contextlib.suppress(Rejected, IndexError):
            return _picked(runner.run(conditions, inputs), counted)
        return None

    return course.followed(run, start[0], start[1], limits.STEP_BYTES)


def _disturbed_steps(
    runner: ModuleRunner, conditions: Conditions, counted: Sequence[int], steps: Any, *how: Any
) -> Outputs:
    outputs: Outputs = []
    for step in steps:
        pairs = zip(resolved(step, outputs), steps[0], strict=True)
        inputs = [new.to(old.dtype) if isinstance(old, Tensor) else new for new, old in pairs]
        outputs = _picked(runner.disturbed(conditions, inputs, *how), counted)
    return outputs


def _recording(
    runner: ModuleRunner,
    conditions: Conditions,
    inputs: Sequence[Any],
    most_bytes: float,
    errors: Mapping[Any, Array],
) -> Recording:
    recorder = Recorder(_weights(runner.model), inputs, most_bytes)
    recorder.errors = errors
    if isinstance(runner.model, Interpreted):
        recorder.place = runner.model.place
    else:
        recorder.follow_modules(runner.model)
    with recorder.entered():
        outputs = runner.run(conditions, inputs)
    return recorder.finish(_numbers(outputs))


def _run_with_errors(
    runner: ModuleRunner, conditions: Conditions, inputs: Sequence[Any], errors: Mapping[Any, Array]
) -> Any:
    with Injector(errors).entered():
        return runner.run(conditions, inputs)


def _holders_returned(model: Any, args: Any, kwargs: Any) -> list[type]:
    return _look_into(model(*args, **kwargs))


def _look_into(value: Any) -> list[type]:
    """From now on, the tensors in a cache or a dataclass are leaves like any others."""
    holders = [leaf for leaf in tensors.leaves(value) if containers.flatten(leaf)[0]]
    kinds = containers.unknown_types(holders)
    for kind in kinds:
        containers.register(kind)
    return kinds


def _weights(model: torch.nn.Module) -> dict[str, Tensor]:
    owner = model.program if isinstance(model, Interpreted) else model
    return dict(itertools.chain(owner.named_parameters(), owner.named_buffers()))


def _program_arguments(program: torch.export.ExportedProgram, args: Any, kwargs: Any) -> Any:
    if not isinstance(args, Tensor) and not args and not kwargs:
        if program.example_inputs is None:
            raise InputError("The exported program has no example inputs, so give some.")
        args, kwargs = program.example_inputs
    args, kwargs = split_arguments(args, kwargs)
    spec = program.call_spec.in_spec
    _, order = pytree.tree_unflatten([None] * spec.num_leaves, spec)
    return args, {key: kwargs[key] for key in (*order, *kwargs) if key in kwargs}


def _input_name(model: Any, path: Sequence[Any]) -> str:
    group, first, *inner = path
    if group.idx == 1:
        return path_name([first, *inner])
    if isinstance(model, torch.jit.ScriptModule):
        method: Any = model.forward
        names = [argument.name for argument in method.schema.arguments[1:]]
    else:
        parameters = inspect.signature(model.forward).parameters.values()
        names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return f"{names[first.idx]}.{path_name(inner)}".strip(".") if first.idx < len(names) else ""
