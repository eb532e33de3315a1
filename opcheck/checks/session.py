"""The workers and the record of one check, from before the export to the report."""

import contextlib
import importlib
import json
import os
import platform
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import torch

from opcheck.checks.findings import Findings
from opcheck.config.options import Options
from opcheck.exporter.kernel_cache import forget_recurrent_kernels
from opcheck.fx import source, tensors
from opcheck.isolation import state as isolation
from opcheck.report import Report
from opcheck.reporting.progress_bar import OnProgress
from opcheck.results import messages, rules
from opcheck.results.base import Location
from opcheck.results.records import Run
from opcheck.runtimes import registry as catalogue
from opcheck.runtimes.worker.client import Worker
from opcheck.support.errors import InputError, UnsupportedTorchError, root_cause
from opcheck.version import __version__

_PACKAGES = ("torch", "onnxscript", "onnx", "onnx-ir", "numpy")
# Below this, loading the whole model takes less time than starting a worker for it.
_LEAST_BYTES_FOR_OWN_WORKER = 32_000_000
_RECORDED_OPTIONS = (
    *("probes", "rtol", "atol", "op_tolerances", "module_tolerances", "providers"),
    *("runtime_options", "timeout", "memory_limit_gb", "fail_on", "min_coverage"),
)


class Session:
    """Enter it before the export, so that the workers start while that runs."""

    def __init__(self, model: Any, options: Options, name: str, builder: Location | None = None):
        self._model = model
        self._options = options
        self._name = name
        self._origin = source.origin_of(model, builder)
        self._cleanup = contextlib.ExitStack()
        self._workers: list[Worker] = []
        self._start_error: Exception | None = None

    def __enter__(self) -> Self:
        """Raises ``InputError`` for a runtime, provider or runtime option that cannot be had."""
        options = self._options
        catalogue.require_known(options.runtime)
        settings = options.runtime_settings
        with contextlib.ExitStack() as stack:
            try:
                for _ in range(2 if _is_large(self._model) else 1):
                    self._workers.append(stack.enter_context(Worker(options.runtime, settings)))
                if settings or options.runtime != Options.runtime:
                    self._workers[0].describe()
            except InputError:
                raise
            except Exception as error:
                self._start_error = error
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._cleanup.close()
        forget_recurrent_kernels()

    def examine(
        self,
        args: Any,
        settings: Mapping[str, Any],
        exported: torch.onnx.ONNXProgram | Exception | None,
        progress: OnProgress,
    ) -> Report:
        """Never raises: opcheck's own errors become part of the report."""
        found = Findings(versions=package_versions())
        try:
            with isolation.random_state_kept(), isolation.real_tensors(), isolation.quiet():
                self._inspect(args, settings, exported, progress, found)
        except InputError as error:
            found.input_error = str(error)
        except UnsupportedTorchError as error:
            found.errors.append(str(error))
        except Exception as error:
            found.errors.append(root_cause(error))
        if not any(result.scope == "model" for result in found.results):
            rule = rules.NO_VALID_INPUTS if found.input_error else rules.OWN_ERROR
            found.results.append(messages.bypassed(rule, "model", location=self._origin))
        return Report((record(self._name, self._options, settings, found),), found.attachments)

    def _inspect(
        self,
        args: Any,
        settings: Mapping[str, Any],
        exported: torch.onnx.ONNXProgram | Exception | None,
        progress: OnProgress,
        found: Findings,
    ) -> None:
        # Imported here, where a torch that has moved its private names cannot stop the export.
        from opcheck.checks.pipeline import inspect_export
        from opcheck.exporter.steps import Exporter
        from opcheck.routes.subject import Subject

        if self._start_error:
            raise self._start_error
        description = self._workers[0].describe()
        found.versions.update(description.versions)
        found.runtime_settings = description.settings
        file = settings.get("f")
        shipped_as_is = isinstance(file, str | os.PathLike) and settings.get("export_params", True)
        subject = Subject(
            self._model,
            args,
            Exporter(settings),
            self._origin,
            exported,
            Path(str(file)).absolute() if shipped_as_is and Path(str(file)).is_file() else None,
        )
        workers = (self._workers[0], self._workers[-1])
        inspect_export(subject, self._options, workers, progress, found)


def unchecked_torchscript(model: Any, options: Options, name: str) -> Report:
    found = Findings(versions=package_versions())
    origin = source.origin_of(model)
    found.results.append(messages.bypassed(rules.TORCHSCRIPT, "model", location=origin))
    return Report((record(name, options, {}, found),))


def record(name: str, options: Options, settings: Mapping[str, Any], found: Findings) -> Run:
    recorded = {key: getattr(options, key) for key in _RECORDED_OPTIONS}
    recorded.update(
        {key: settings[key] for key in ("opset_version", "optimize") if key in settings}
    )
    return Run(
        model=name,
        runtime=options.runtime,
        results=tuple(found.results),
        graph=found.graph,
        versions=found.versions,
        runtime_settings=found.runtime_settings,
        # As a log would give them back: lists, not tuples.
        options=json.loads(json.dumps(recorded, default=_plain)),
        seed=options.seed,
        root=os.getcwd(),
        errors=tuple(found.errors),
        input_error=found.input_error,
    )


def package_versions() -> dict[str, str]:
    # From the modules, since a nightly build may be installed under another name.
    modules = {name: importlib.import_module(name.replace("-", "_")) for name in _PACKAGES}
    packages = {name: str(module.__version__) for name, module in modules.items()}
    return {"opcheck": __version__, "python": platform.python_version(), **packages}


def _plain(value: object) -> object:
    return dict(value) if isinstance(value, Mapping) else str(value)


def _is_large(model: Any) -> bool:
    weights = list(model.parameters()) if hasattr(model, "parameters") else []
    return tensors.has_data(weights) and tensors.byte_size(weights) >= _LEAST_BYTES_FOR_OWN_WORKER
