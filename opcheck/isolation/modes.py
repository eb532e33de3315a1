"""The settings of the caller's thread that decide what a module computes."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch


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
        torch.set_default_dtype(self.default_dtype)
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.gradients))
            for device, dtype in self.autocast.items():
                stack.enter_context(torch.autocast(device, dtype))
            yield
