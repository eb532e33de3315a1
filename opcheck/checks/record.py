"""The parts of one run, gathered as the checks go, so that an error of opcheck's loses nothing."""

import contextlib
import importlib
import json
import os
import platform
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from opcheck.config.options import Options
from opcheck.judge.excuses import counted_in
from opcheck.judge.outcome import Inconclusive
from opcheck.report import Report
from opcheck.results import messages, rules
from opcheck.results.agreement import Agreement
from opcheck.results.base import Location
from opcheck.results.records import GraphNode, Result, Run
from opcheck.results.steps import Steps
from opcheck.runtimes.protocol import Description
from opcheck.support import debug
from opcheck.support.errors import InputError, UnsupportedTorchError, root_cause
from opcheck.version import __version__

_PACKAGES = ("torch", "onnxscript", "onnx", "onnx-ir", "numpy")
_RECORDED_OPTIONS = (
    *("probes", "rtol", "atol", "op_tolerances", "module_tolerances", "providers"),
    *("runtime_options", "timeout", "memory_limit_gb", "fail_on", "min_coverage"),
    "min_agreement",
)


@dataclass
class RunRecord:
    """One model on one runtime. Only opcheck's own errors go in ``errors``, never the export's."""

    name: str
    options: Options
    origin: Location | None = None
    """Where to point when a result has no line of its own."""
    export_settings: Mapping[str, Any] = field(default_factory=dict)
    runtime: Description = field(default_factory=lambda: Description({}))
    results: list[Result] = field(default_factory=list)
    graph: tuple[GraphNode, ...] = ()
    caveats: list[str] = field(default_factory=list)
    not_compared: bool = False
    interrupted: bool = False
    agreement: Agreement | None = None
    sizes_tried: dict[str, tuple[int, ...]] = field(default_factory=dict)
    steps: Steps | None = None
    errors: list[str] = field(default_factory=list)
    input_error: str = ""
    excuses: Counter[str] = field(default_factory=Counter)
    attachments: dict[str, bytes] = field(default_factory=dict)

    @contextlib.contextmanager
    def guard(self, doing: str) -> Iterator[None]:
        """Time a phase, count its excuses, and keep its exception as bad input or an own error."""
        try:
            with debug.timed(doing), counted_in(self.excuses):
                yield
        except InputError as error:
            self.input_error = str(error)
        except Exception as error:
            self.own_error(doing, error)

    def own_error(self, doing: str, error: Exception) -> Inconclusive:
        debug.note_error(f"while {doing}", error)
        is_plain = isinstance(error, UnsupportedTorchError)
        text = str(error) if is_plain else f"while {doing}: {root_cause(error)}"
        if not (is_plain and text in self.errors):
            self.errors.append(text)
        return Inconclusive(rules.OWN_ERROR, quoted_error="" if is_plain else root_cause(error))

    def bypass_model(self, why: Inconclusive) -> None:
        fields = {"quoted_error": why.quoted_error, "location": self.origin}
        self.results.append(messages.bypassed(why.rule, "model", why.detail, **fields))

    def report(self, **fields: Any) -> Report:
        """A model that has no result yet gets a bypass. The fields are further ones of ``Run``."""
        if "sweep" not in fields and not any(result.scope == "model" for result in self.results):
            rule = rules.NO_VALID_INPUTS if self.input_error else rules.OWN_ERROR
            self.bypass_model(Inconclusive(rule))
        options, settings = self.options, self.export_settings
        recorded = {key: getattr(options, key) for key in _RECORDED_OPTIONS}
        recorded |= {key: settings[key] for key in ("opset_version", "optimize") if key in settings}
        run = Run(
            model=self.name,
            runtime=options.runtime,
            results=tuple(self.results),
            graph=self.graph,
            versions=self.versions,
            runtime_settings=self.runtime.settings,
            # As a log would give them back: lists, not tuples.
            options=json.loads(json.dumps(recorded, default=_plain)),
            seed=options.seed,
            root=os.getcwd(),
            not_compared=self.not_compared,
            interrupted=self.interrupted,
            agreement=self.agreement,
            sizes_tried=self.sizes_tried,
            steps=self.steps,
            errors=tuple(self.errors),
            input_error=self.input_error,
            caveats=tuple(dict.fromkeys([*self.caveats, *self.runtime.caveats])),
            excuses=dict(sorted(self.excuses.items())),
            **fields,
        )
        return Report((run,), dict(self.attachments))

    @property
    def versions(self) -> dict[str, str]:
        # From the modules, since a nightly build may be installed under another name.
        modules = {name: importlib.import_module(name.replace("-", "_")) for name in _PACKAGES}
        packages = {name: str(module.__version__) for name, module in modules.items()}
        own = {"opcheck": __version__, "python": platform.python_version()}
        return own | packages | self.runtime.versions


def _plain(value: object) -> object:
    return dict(value) if isinstance(value, Mapping) else str(value)
