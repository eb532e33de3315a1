"""ONNX Runtime's execution providers: their options, and whether they are really there."""

import contextlib
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from importlib import metadata
from typing import IO, Any

import onnxruntime as ort

from opcheck.support.errors import InputError, one_line, unknown

CPU = "CPUExecutionProvider"
_CUDA = "CUDAExecutionProvider"
_TENSORRT = "TensorrtExecutionProvider"
# The options that make a provider round float32 more coarsely, and to what, the coarsest first.
_LOSSY = {"trt_bf16_enable": "bf16", "trt_fp16_enable": "f16", "use_tf32": "tf32"}
# Each of these installs the same files as the plain package, and the last to be installed wins.
_OTHER_BUILDS = ("gpu", "directml", "openvino", "migraphx", "rocm")
_MISSING_LIBRARY = re.compile(r"Failed to load library .* with error: (.*)")

Provider = tuple[str, dict[str, str]]


class Providers:
    """Those that the user asked for. An option is written ``CUDAExecutionProvider.device_id``."""

    def __init__(self, names: str, options: Mapping[str, str]) -> None:
        self._options: dict[str, dict[str, str]] = {name: {} for name in names.split(",")}
        for name in self._options:
            if name not in ort.get_available_providers():
                error = unknown("execution provider", name, ort.get_available_providers())
                raise InputError(f"{error} {clash_of_packages()}".strip())
        for key, value in options.items():
            name, _, option = key.partition(".")
            if name not in self._options:
                raise InputError(f"The option {key} is for a provider that is not among {names}.")
            self._options[name][option] = value
        if _CUDA in self._options:
            # It is on by default, and would fail every right matrix product.
            self._options[_CUDA].setdefault("use_tf32", "0")

    def __str__(self) -> str:
        return ",".join(self._options)

    @property
    def prefers_cpu(self) -> bool:
        return next(iter(self._options)) == CPU

    @property
    def precision(self) -> str | None:
        """What the user has let float32 be computed in."""
        lossy = [key for found in self._options.values() for key in found if _is_lossy(key, found)]
        return next((name for key, name in _LOSSY.items() if key in lossy), None)

    def settings(self) -> dict[str, str]:
        """For the log."""
        options = {
            f"{name}.{key}": value
            for name, found in self._options.items()
            for key, value in found.items()
        }
        precision = {"precision": self.precision} if self.precision else {}
        return {"providers": str(self), **options, **precision}

    def listed(self, *, exact: bool) -> list[Provider]:
        """As a session takes them. ``exact`` switches off what lowers the precision."""
        return [
            (name, {k: _off(k) if exact and _is_lossy(k, found) else v for k, v in found.items()})
            for name, found in self._options.items()
        ]

    def require_started(self, start: Callable[[], Any]) -> Any:
        """The session that ``start`` makes. Left alone, it would quietly use the CPU instead."""
        if self._options.keys() & {_CUDA, _TENSORRT}:
            if self.precision != "tf32":  # TensorRT has no option for it.
                os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
            # The worker does not import torch, which is what usually loads CUDA's libraries.
            if hasattr(ort, "preload_dlls"):  # Since 1.21.
                ort.preload_dlls()
        with _native_errors() as said:
            try:
                session, cause = start(), "its libraries or its device were not found"
                missing = [name for name in self._options if name not in session.get_providers()]
            except Exception as error:
                missing, cause = list(self._options), str(error)
            said.seek(0)
            library = _MISSING_LIBRARY.search(said.read().decode(errors="replace"))
        if missing:
            raise InputError(
                f"ONNX Runtime cannot start {', '.join(missing)}:"
                f" {one_line(library[1] if library else cause).rstrip('.')}. Nothing was checked."
            )
        return session


def _off(key: str) -> str:
    """TensorRT refuses a 0."""
    return "False" if key.startswith("trt_") else "0"


def _is_lossy(key: str, options: Mapping[str, str]) -> bool:
    return key in _LOSSY and options[key].lower() in ("1", "true")


@contextlib.contextmanager
def _native_errors() -> Iterator[IO[bytes]]:
    """Why a provider did not load is only ever written to the standard error."""
    with tempfile.TemporaryFile() as file:
        before = os.dup(2)
        os.dup2(file.fileno(), 2)
        try:
            yield file
        finally:
            os.dup2(before, 2)
            os.close(before)


def clash_of_packages() -> str:
    """What to do, if the plain package has overwritten another build. Else nothing."""
    if getattr(ort, "package_name", "onnxruntime") != "onnxruntime":
        return ""
    for build in _OTHER_BUILDS:
        if any(metadata.distributions(name=(name := f"onnxruntime-{build}"))):
            return (
                f"The package onnxruntime has overwritten {name}. To get it back, run:"
                f" pip uninstall -y onnxruntime {name}, and then: pip install {name}"
            )
    return ""
