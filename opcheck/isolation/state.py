"""Keeping the checks and the user's process from noticing each other."""

import contextlib
import io
import logging
import random
import warnings
from collections.abc import Iterator

import numpy as np
import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily


@contextlib.contextmanager
def random_state_kept() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextlib.contextmanager
def real_tensors() -> Iterator[None]:
    """Undo a ``FakeTensorMode`` or a default device that the caller left on."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(unset_fake_temporarily())
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        yield


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """The exporter warns, logs, and prints half-built graphs."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            yield
    finally:
        logging.disable(level)
