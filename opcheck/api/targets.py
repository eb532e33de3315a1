"""Loading a TARGET: ``file.py:function``, ``package.module:function``, ``hf:ID`` or a file."""

import importlib
import importlib.util
import inspect
import os
import sys
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, cast

from opcheck.checks.file.request import NEEDS_INPUTS, FileCheck
from opcheck.config.options import Options
from opcheck.results.base import Location
from opcheck.support.errors import InputError, root_cause, unknown

if TYPE_CHECKING:
    from opcheck.models.hub.parts import Part
    from opcheck.models.hub.pretrained import Pretrained

HUB = "hf:"
_FORMS = "file.py:function, package.module:function, hf:ID, model.pt2 or model.onnx"
_SAVED = (".pt2", ".onnx")


@dataclass(frozen=True)
class Target:
    """What every way in makes of its arguments, and the launcher takes."""

    model: Any
    args: Any = ()
    export_kwargs: Mapping[str, Any] = field(default_factory=dict)
    name: str | None = None
    origin: Location | None = None
    file: Path | None = None
    """What is held against the model, in place of an export."""
    pretrained: "Pretrained | None" = None
    """For ``hf:ID``: the transformers model, with its tokenizer and its processor."""
    part: "Part | None" = None
    """Which of that model's files this is."""

    @property
    def kwargs(self) -> Any:
        return self.export_kwargs.get("kwargs")

    @property
    def description(self) -> str:
        """For people, whatever the run is named after."""
        model = self.model.name if isinstance(self.model, Path) else type(self.model).__name__
        model = self.pretrained.name if self.pretrained else model
        return f"{model} ({self.file.name})" if self.file else model

    @property
    def is_traced(self) -> bool:
        """Whether the TorchScript exporter was asked for."""
        import torch

        is_captured = isinstance(self.model, torch.export.ExportedProgram | torch.onnx.ONNXProgram)
        return not self.export_kwargs.get("dynamo", True) and not is_captured

    def parts(self) -> "list[Target]":
        """A target for each file that it is exported as."""
        if self.pretrained is None or self.part or self.file:
            return [self]
        from opcheck.models.hub.parts import parts_of

        parts = parts_of(self.pretrained)
        own = {key: value for key, value in self.export_kwargs.items() if key != "kwargs"}
        return [
            replace(
                self,
                model=part.module,
                export_kwargs=part.settings | own,
                name=f"{self.name}-{part.name}" if parts[1:] else self.name,
                part=part,
            )
            for part in parts
        ]

    def own_options(self, options: Options, is_reread: bool = False) -> Options:
        """With inputs that know the model's preprocessors, and what this part takes of them."""
        if not options.has_inputs:
            # A file may yet turn out to write text, whose tokens are answers too.
            if options.metric is not None or not (options.min_agreement is None or self.file):
                raise InputError(NEEDS_INPUTS)
            return options
        from opcheck.inputs.data.source import Data

        data = Data.of(options.inputs)
        if is_reread:
            data.keep()
        adapt = self.part and self.part.own_inputs
        return replace(options, inputs=data.but(pretrained=self.pretrained, adapt=adapt))

    def with_settings(self, **export_kwargs: Any) -> "Target":
        return replace(self, export_kwargs={**self.export_kwargs, **export_kwargs})

    def against(self, f: Any, name: str | None = None) -> "Target":
        if not isinstance(f, str | os.PathLike):
            raise InputError(f"The file must be given by its path, not as {type(f).__name__}.")
        return replace(self, file=Path(f), name=name or Path(f).stem)

    def file_check(self, traced: bool = False) -> FileCheck:
        assert self.file is not None
        parts = self.model, self.args, self.kwargs, self.file, str(self.name), self.origin
        return FileCheck(*parts, traced, self.pretrained)


class TracedExport:
    """With the flag on, this stands for the None that a TorchScript export returns."""


def target_of(model: Any, args: Any, export_kwargs: Mapping[str, Any]) -> Target:
    """From the arguments of a public function."""
    if not (isinstance(model, str) and model.startswith(HUB)):
        return Target(model, args, export_kwargs)
    if not isinstance(args, tuple | list | None) or args or export_kwargs.get("kwargs"):
        raise InputError(f"{model} makes its own example. Give further inputs in Options.inputs.")
    return load(model).with_settings(**{k: v for k, v in export_kwargs.items() if k != "kwargs"})


def load(text: str, /, **arguments: Any) -> Target:
    if text.startswith(HUB):
        return _load_pretrained(text.removeprefix(HUB), arguments)
    if text.lower().endswith(_SAVED):
        if arguments:
            raise InputError(f"{text} is a saved program, which takes no arguments.")
        if not Path(text).is_file():
            raise InputError(f"There is no file {text}.")
        return _load_program(Path(text)) if text.lower().endswith(".pt2") else Target(Path(text))
    builder, built = call(text, **arguments)
    shaped = isinstance(built, tuple | list) and len(built) in (2, 3)
    if not shaped or not all(isinstance(extra, Mapping) for extra in built[2:]):
        found = type(built).__name__
        if isinstance(built, tuple | list):
            found = f"({', '.join(type(item).__name__ for item in built)})"
        raise InputError(
            f"{text} must return (model, args) or (model, args, export_kwargs), not {found}."
        )
    from opcheck.fx.source import definition_of

    return Target(built[0], built[1], dict(*built[2:]), origin=definition_of(builder))


def call(text: str, /, **arguments: Any) -> tuple[Callable[[], Any], Any]:
    """The function that ``file.py:function`` or ``module:function`` names, and its result."""
    function = function_named(text)
    return function, _run(text, lambda: function(**arguments))


def function_named(text: str) -> Callable[..., Any]:
    where, name, is_file = _parts(text)
    module = _run(where, lambda: _import_file(Path(where)) if is_file else _import_module(where))
    function = getattr(module, name, None)
    if not callable(function):
        defined = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise unknown(f"function in {where}:", name, defined or ["none"])
    return cast(Callable[..., Any], function)


def input_sets(text: str) -> Any:
    """What ``--inputs`` names: a file, a folder, or a function that returns any other inputs."""
    from opcheck.inputs.data.source import Data

    where, _, name = text.rpartition(":")
    if os.path.exists(text) or not (where and name.isidentifier()):
        return Data(text)
    return Data(Options(inputs=call(text)[1]).inputs, again=lambda: call(text)[1])


def metric_named(text: str | None) -> Any:
    return function_named(text) if text and ":" in text else text


def anchored(text: str, folder: Path) -> tuple[str, Path | None]:
    """The target with its file, if it names one, taken from the folder; and that file."""
    # A suite that was written on Windows runs on Linux too.
    text = text.replace("\\", "/")
    if text.startswith(HUB):
        local = folder / text.removeprefix(HUB)
        return (f"{HUB}{local}" if local.is_dir() else text), None
    if text.lower().endswith(_SAVED):
        return str(folder / text), folder / text
    where, name, is_file = _parts(text)
    return (f"{folder / where}:{name}", folder / where) if is_file else (text, None)


def short_name(text: str) -> str:
    if text.startswith(HUB):
        return Path(text.removeprefix(HUB)).name
    return Path(text).stem if text.lower().endswith(_SAVED) else _parts(text)[1]


def _parts(text: str) -> tuple[str, str, bool]:
    where, colon, name = text.rpartition(":")
    if not colon or not where or not name.isidentifier():
        raise InputError(f"{text!r} names no function. Give {_FORMS}.")
    return where, name, where.endswith(".py") or os.sep in where


def _run(what: str, action: Callable[[], Any]) -> Any:
    try:
        return action()
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        frames = inspect.getinnerframes(error.__traceback__, 0) if error.__traceback__ else []
        own = [
            f"{frame.filename}:{frame.lineno}"
            for frame in frames[1:]
            if not frame.filename.startswith(("<", __file__, sys.base_prefix, sys.prefix))
        ]
        place = f" (at {own[-1]})" if own else ""
        raise InputError(f"{what} raises {root_cause(error)}{place}") from error


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    path = path.resolve()
    loaded = sys.modules.get(path.stem)
    taken = loaded is not None and getattr(loaded, "__file__", None) != str(path)
    name = path.stem.replace(".", "_") + ("_target" if taken else "")
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise InputError(f"{path} is not a Python file. Give {_FORMS}.")
    # As with `python file.py`, its neighbours can be imported. torch.cond needs it by name.
    sys.path.insert(0, str(path.parent))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _import_module(name: str) -> ModuleType:
    sys.path.insert(0, os.getcwd())
    return importlib.import_module(name)


def _load_pretrained(name: str, arguments: Mapping[str, Any]) -> Target:
    from opcheck.fx.source import definition_of
    from opcheck.models.hub import loading

    for key in arguments.keys() - (known := ("revision", "trust_remote_code")):
        raise unknown(f"argument of {HUB}{name}:", key, known)
    pretrained = loading.load(name, **arguments)
    model, settings = pretrained.model, {"kwargs": pretrained.example()}
    return Target(
        model, (), settings, pretrained.name, definition_of(model.forward), pretrained=pretrained
    )


def _load_program(path: Path) -> Target:
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is corrupt, or was not written by torch.export.save.")
    import torch

    from opcheck.isolation.quiet import quiet

    try:
        with quiet():
            return Target(torch.export.load(path), name=path.stem)
    except Exception as error:
        raise InputError(
            f"Cannot load {path} as an exported program: {root_cause(error)}"
        ) from error
