"""What to check, and how strictly."""

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, Literal

from opcheck.support.errors import InputError, unknown

DEFAULT_PROBES = ("example", "materialized", "shapes")
THOROUGH_PROBES = (*DEFAULT_PROBES, "edge")
_PROBES = (*THOROUGH_PROBES, "user")
METRICS = ("label", "cosine", "variance")

Tolerance = tuple[float, float]
"""``(rtol, atol)``"""


@dataclass(frozen=True, kw_only=True)
class Options:
    """Settings of one check. docs/reference.md describes each field."""

    probes: Sequence[str] = DEFAULT_PROBES
    seed: int = 0
    rtol: float | None = None
    atol: float | None = None
    runtime: str = "onnxruntime"
    log: str | os.PathLike[str] | None = None
    op_tolerances: Mapping[str, Tolerance] = field(default_factory=dict)
    module_tolerances: Mapping[str, Tolerance] = field(default_factory=dict)
    providers: Sequence[str | tuple[str, Mapping[str, Any]]] = ()
    runtime_options: Mapping[str, str] = field(default_factory=dict)
    inputs: Iterable[Any] | str | os.PathLike[str] = ()
    domains: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    timeout: float = 60.0
    memory_limit_gb: float = 4.0
    fail_on: Literal["error", "warning"] = "error"
    min_coverage: float = 0.0
    reproductions: bool = True
    min_snr_db: float | None = None
    min_agreement: float | None = None
    metric: Callable[[Any, Any], Any] | str | None = None
    fix: bool = False
    fix_timeout: float = 600.0
    keep_partial_fix: bool = False
    input_map: Mapping[str, str | int] = field(default_factory=dict)
    output_map: Mapping[str, str | int] = field(default_factory=dict)
    state: Mapping[str, str] | None = None
    steps: int = 32

    def __post_init__(self) -> None:
        for name in ("probes", "providers"):
            value = getattr(self, name)
            if not isinstance(value, list | tuple | set | frozenset):
                raise InputError(f"{name} must be a list or tuple, not {type(value).__name__}.")
            object.__setattr__(self, name, tuple(value))
        self._require_inputs()
        self._separate_provider_options()
        for probe in self.probes:
            if probe not in _PROBES:
                raise unknown("probe", str(probe), _PROBES)
        if "user" in self.probes and not self.has_inputs:
            raise InputError("The user probe needs input sets: pass them as inputs.")
        if not self.probes and not self.has_inputs:
            raise InputError(f"probes is empty. Choose from {', '.join(THOROUGH_PROBES)}.")
        if not isinstance(self.seed, int):
            raise InputError(f"seed must be an integer, not {self.seed!r}.")
        # With one of them left at some default, rtol=0 would not mean what it says.
        if (self.rtol is None) != (self.atol is None):
            raise InputError("Give both rtol and atol, or neither.")
        if self.tolerance is not None:
            _require_tolerance("rtol and atol", self.tolerance)
        for pattern, tolerance in (*self.op_tolerances.items(), *self.module_tolerances.items()):
            if not isinstance(pattern, str):
                raise InputError(f"Tolerances are by name, such as 'aten.gelu', not {pattern!r}.")
            _require_tolerance(f"The tolerance for {pattern!r}", tolerance)
        for name in ("timeout", "memory_limit_gb", "fix_timeout"):
            value = getattr(self, name)
            if not _is_size(value) or value == 0:
                raise InputError(f"{name} must be a number above 0, not {value!r}.")
        if not _is_size(self.min_coverage) or self.min_coverage > 1:
            raise InputError(f"min_coverage must be from 0 to 1, not {self.min_coverage!r}.")
        if self.min_snr_db is not None and not _is_size(self.min_snr_db):
            raise InputError(f"min_snr_db must be a number of 0 or more, not {self.min_snr_db!r}.")
        for name in ("input_map", "output_map"):
            if not isinstance(value := getattr(self, name), Mapping):
                raise InputError(f"{name} must be a dict by the file's names, not {value!r}.")
        if not isinstance(self.state, Mapping | None):
            raise InputError(f"state must be a dict of outputs and inputs, not {self.state!r}.")
        if type(self.steps) is not int or self.steps < 1:
            raise InputError(f"steps must be a whole number of 1 or more, not {self.steps!r}.")
        if self.fail_on not in ("error", "warning"):
            raise unknown("fail_on level", str(self.fail_on), ("error", "warning"))

    def _require_inputs(self) -> None:
        given, least = self.inputs, self.min_agreement
        if isinstance(given, list | set | frozenset):
            object.__setattr__(self, "inputs", tuple(given))
        is_many = any(hasattr(given, each) for each in ("__iter__", "__getitem__", "__fspath__"))
        if not is_many or isinstance(given, Mapping | bytes) or hasattr(given, "dtype"):
            raise InputError(
                "inputs must be a list or another iterable of input sets, a DataLoader or a path,"
                f" not {type(given).__name__}."
            )
        if least is not None and not (_is_size(least) and least <= 1):
            raise InputError(f"min_agreement must be from 0 to 1, not {least!r}.")
        if not (self.metric is None or callable(self.metric) or self.metric in METRICS):
            raise unknown("metric", str(self.metric), METRICS)

    @property
    def has_inputs(self) -> bool:
        return not isinstance(self.inputs, tuple) or bool(self.inputs)

    def _separate_provider_options(self) -> None:
        """ONNX Runtime's ``(name, {option: value})`` becomes the runtime option ``name.option``."""
        names, options = [], dict(self.runtime_options)
        for provider in self.providers:
            match provider:
                case str():
                    names.append(provider)
                case (str() as name, Mapping() as own):
                    names.append(name)
                    options.update({f"{name}.{key}": str(value) for key, value in own.items()})
                case _:
                    raise InputError(f"A provider is a name or (name, options), not {provider!r}.")
        object.__setattr__(self, "providers", tuple(names))
        object.__setattr__(self, "runtime_options", options)

    @property
    def tolerance(self) -> Tolerance | None:
        return None if self.rtol is None or self.atol is None else (self.rtol, self.atol)

    @property
    def runtime_settings(self) -> dict[str, str]:
        providers = {"providers": ",".join(map(str, self.providers))} if self.providers else {}
        return {**{key: str(value) for key, value in self.runtime_options.items()}, **providers}

    def tolerance_for(self, op: str, module: str) -> Tolerance | None:
        """The user's tolerance for a node: its op's, else its module's, else the general one."""
        for name, table in ((op, self.op_tolerances), (module, self.module_tolerances)):
            patterns = [pattern for pattern in table if matches(name, pattern)]
            if patterns:
                rtol, atol = table[max(patterns, key=len)]
                return rtol, atol
        return self.tolerance


def require_options(options: object) -> Options | None:
    if not isinstance(options, Options | None):
        raise InputError(f"options must be an opcheck.Options, not {type(options).__name__}.")
    return options


def matches(dotted_name: str, pattern: str) -> bool:
    """Whether a glob names this op or module, or a parent of it (``aten.gelu``, ``encoder``)."""
    return fnmatchcase(dotted_name, pattern) or fnmatchcase(dotted_name, f"{pattern}.*")


def _is_size(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value) and value >= 0


def _require_tolerance(name: str, value: object) -> None:
    if not (isinstance(value, tuple | list) and len(value) == 2 and all(map(_is_size, value))):
        raise InputError(f"{name} must be two numbers (rtol, atol) of 0 or more, not {value!r}.")
