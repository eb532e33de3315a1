"""What opcheck asks of a runtime. Provisional: examples/half_runtime is a package that adds one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import numpy as np

Array = np.ndarray[Any, Any]
Session = Callable[[Mapping[str, Array]], Sequence[Array]]
"""Runs a loaded model on inputs by name, and returns its outputs in order."""

Optimization = Literal["none", "basic", "default"]
FailureKind = Literal["error", "missing-kernel", "untranslatable", "crash", "timeout"]

THREADS = "OPCHECK_WORKER_THREADS"
"""A worker's environment variable: how many threads to use, or 0 for the runtime's default."""
PYTHON = "python"
"""The option of every runtime that names the interpreter of its worker."""


class Runtime(Protocol):
    """Lives in the worker process, so it may crash or hang."""

    def __init__(self, options: Mapping[str, str]) -> None:
        """Raise ``InputError`` for an option or a device that is not available."""

    def describe(self) -> "Description": ...

    def load(self, model: bytes | str, optimization: Optimization) -> Session:
        """Load a serialized model, or the one at a path. Any exception is that model's fail.

        Single nodes come with the optimization "none", and the whole model with "default". Raise
        ``MissingKernelError`` for a valid model that cannot be served, and return ``Placed`` for
        one that does not run on the device that was asked for.
        """


@dataclass(frozen=True)
class Description:
    versions: dict[str, str]
    settings: dict[str, str] = field(default_factory=dict)
    """What the log should record, such as the device."""
    lower_optimizations: Mapping[Optimization, str] = field(default_factory=dict)
    """How a user asks for each level below the default, highest first. Without any, no fault gets
    the stage runtime-optimizer."""
    reproduction_code: Mapping[Optimization, str] = field(default_factory=dict)
    """For a ``repro.py``: defines ``run(program, inputs)``, from an ``ONNXProgram`` to tensors."""
    caveats: tuple[str, ...] = ()
    """What the user should know about this installation."""
    plain_code: Mapping[Optimization, str] = field(default_factory=dict)
    """For a ``repro.py``, without torch: defines ``infer(path, feeds)``, from and to arrays."""
    needs_finished_graphs: bool = False
    """Whether single nodes need what a whole export has: declared types, and folded constants."""


@dataclass(frozen=True)
class Placed:
    """A session that says where it runs."""

    session: Session
    ran_on: str
    """Empty on the device that was asked for."""

    def __call__(self, feeds: Mapping[str, Array]) -> Sequence[Array]:
        return self.session(feeds)


class MissingKernelError(Exception):
    """The model is valid, but the runtime does not implement one of its ops for these types."""


class RuntimeFailure(Exception):
    """The runtime gave no outputs."""

    def __init__(self, kind: FailureKind, text: str):
        super().__init__(kind, text)
        self.kind = kind
        self.text = text
