"""The settings of the caller's thread that decide what a module computes."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from opcheck.exporter.private import unfrozen_flags


@dataclass(frozen=True)
class Modes:
    """They belong to a thread, so another thread or process has to be told."""

    gradients: bool
    autocast: dict[str, torch.dtype]
    default_dtype: torch.dtype

    @classmethod
    def current(cls) -> "Modes":
        devices = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
        autocast = {device: torch.get_autocast_dtype(device) for device in devices}
        return cls(torch.is_grad_enabled(), autocast, torch.get_default_dtype())

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Only in a process of opcheck's own."""
        torch.set_default_dtype(self.default_dtype)
        with unfrozen_flags():  # torch's own tests freeze them when they are imported.
            _use_full_precision()
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.gradients))
            for device, dtype in self.autocast.items():
                stack.enter_context(torch.autocast(device, dtype))
            yield


def _use_full_precision() -> None:
    """What trades digits for speed is not exported, and would only blur the reference."""
    backends: Any = torch.backends
    backends.fp32_precision = backends.cudnn.fp32_precision = "none"
    # The older switches set the newer ones too, and torch raises where the two disagree.
    torch.set_float32_matmul_precision("highest")
    backends.cudnn.allow_tf32 = False
    backends.mkldnn.conv.fp32_precision = backends.mkldnn.rnn.fp32_precision = "ieee"
    torch.set_flush_denormal(False)
