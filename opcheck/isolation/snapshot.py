"""Calling functions on a value as it once was, so that no call sees what another did to it."""

import contextlib
import functools
import pickle
from collections.abc import Callable, Iterable
from typing import Any, Protocol, Self

from opcheck.isolation import helper
from opcheck.isolation.forking import Fork, can_fork, isolated
from opcheck.isolation.link import Link
from opcheck.support import debug

Request = tuple[Any, ...]
"""A top-level function, and the arguments that it takes after the value."""


class Unchanged(Protocol):
    """A value that each call finds as it first was, whatever earlier calls did to it."""

    def call(self, *request: Any, limits: tuple[float, float] | None = None) -> Any:
        """``limits`` are seconds and gigabytes. Raises what the function does, or ``Died``."""


class Copies:
    """The value as it is at each call, or, where there is no fork, as it is now."""

    def __init__(self, value: Any) -> None:
        self._value = value
        self._frozen = None if can_fork() else helper.frozen(value)

    def call(self, *request: Any, limits: tuple[float, float] | None = None) -> Any:
        function, *arguments = request
        if self._frozen is not None:
            return helper.call_thawed(self._frozen, lambda value: function(value, *arguments))
        return isolated(lambda: function(self._value, *arguments), *limits or ())


class Unchanging:
    """A value that no call changes, and that needs no copy."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def call(self, *request: Any, limits: tuple[float, float] | None = None) -> Any:
        run = functools.partial(request[0], self._value, *request[1:])
        return isolated(run, *limits) if limits else run()


class Snapshot:
    """A child that keeps the whole process as it is now, the generators included.

    ``prepare`` runs in it, and gives the value and the requests to work on until others come.
    """

    def __init__(
        self, prepare: Callable[[], tuple[Any, Iterable[Request]]], spare_core: bool = False
    ) -> None:
        self._child = Fork(functools.partial(_serve, prepare), spare_core=spare_core)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._child.__exit__()

    def call(self, *request: Any, limits: tuple[float, float] | None = None) -> Any:
        self._child.link.send((request, limits))
        return pickle.loads(self._child.link.result())


def _serve(prepare: Callable[[], tuple[Any, Iterable[Request]]], link: Link) -> None:
    value, ahead = prepare()

    def answer(request: Request, limits: Any = None) -> bytes:
        function, *arguments = request
        with debug.timed(f"running the module ({function.__name__})"):
            return isolated(lambda: pickle.dumps(function(value, *arguments)), *limits or ())

    ready: dict[Request, bytes] = {}
    for request in ahead:
        with contextlib.suppress(Exception):  # Whoever asks for it meets that again.
            ready[request] = answer(request)
    while True:
        try:
            request, limits = link.receive()
        except EOFError:  # The check is over.
            return
        is_key = all(isinstance(part, int) or callable(part) for part in request)
        found = ready.pop(request, None) if is_key else None
        link.serve(lambda _: found or answer(request, limits))  # noqa: B023
