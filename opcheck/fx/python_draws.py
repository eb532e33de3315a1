"""Python's and NumPy's random numbers, drawn by PyTorch's random ops instead."""

import contextlib
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from opcheck.fx import source
from opcheck.support import noise

_Draw = Callable[..., Tensor]


def _shape(size: Any, *parameters: Any) -> Any:
    if size is None:
        return torch.broadcast_shapes(*(getattr(each, "shape", ()) for each in parameters))
    return size if isinstance(size, tuple | list) else (size,)


def _number(value: Any) -> Any:
    return torch.as_tensor(value) if isinstance(value, np.ndarray | np.generic) else value


def _uniform(low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Tensor:
    drawn = torch.rand(_shape(size, low, high), dtype=torch.float32).double()
    return drawn * _number(high - low) + _number(low)  # type: ignore[no-any-return]


def _normal(loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Tensor:
    drawn = torch.randn(_shape(size, loc, scale), dtype=torch.float32).double()
    return drawn * _number(scale) + _number(loc)  # type: ignore[no-any-return]


def _below(low: Any, high: Any = None, size: Any = None) -> Tensor:
    return (_uniform(0, low, size) if high is None else _uniform(low, high, size)).floor().long()


_DRAWS: dict[tuple[Any, str], _Draw] = {
    (random, "random"): _uniform,
    (random, "uniform"): lambda a, b: _uniform(a, b),
    (random, "gauss"): lambda mu=0.0, sigma=1.0: _normal(mu, sigma),
    (random, "normalvariate"): lambda mu=0.0, sigma=1.0: _normal(mu, sigma),
    (random, "randint"): lambda a, b: _below(a, b + 1),
    (random, "randrange"): lambda start, stop=None: _below(start, stop),
    (np.random, "rand"): lambda *size: _uniform(size=size),
    (np.random, "random"): lambda size=None: _uniform(size=size),
    (np.random, "random_sample"): lambda size=None: _uniform(size=size),
    (np.random, "uniform"): _uniform,
    (np.random, "randn"): lambda *size: _normal(size=size),
    (np.random, "standard_normal"): lambda size=None: _normal(size=size),
    (np.random, "normal"): _normal,
    (np.random, "randint"): _below,
}


@contextlib.contextmanager
def as_tensors() -> Iterator[None]:
    """For a capture. What usually turns such an array into a tensor lets the tensor through."""
    from_numpy = torch.from_numpy

    def astype(tensor: Tensor, dtype: Any) -> Tensor:
        return tensor.to(getattr(torch, np.dtype(dtype).name))

    with (
        _drawing(lambda drawn: drawn),
        mock.patch.object(
            torch, "from_numpy", lambda x: x if torch.is_tensor(x) else from_numpy(x)
        ),
        mock.patch.object(Tensor, "astype", astype, create=True),
    ):
        yield


def as_numbers() -> contextlib.AbstractContextManager[list[str]]:
    """For a run on the shared noise, in which the model gets the types that it always does."""
    return _drawing(lambda drawn: drawn.numpy() if drawn.dim() else drawn.item())


def are_made_by(model: torch.nn.Module, arguments: Any) -> bool:
    """It runs the model."""
    with as_numbers() as made, contextlib.suppress(Exception):
        model(*arguments[0], **arguments[1])
    return bool(made)


@contextlib.contextmanager
def _drawing(convert: Callable[[Tensor], Any]) -> Iterator[list[str]]:
    """For the model's own code alone. Gives the names of the functions that it has called."""
    made: list[str] = []

    def standing_in(name: str, plain: Any, draw: _Draw) -> Any:
        def function(*args: Any, **kwargs: Any) -> Any:
            if source.is_own(sys._getframe(1).f_code.co_filename) and not noise.is_fresh():
                with contextlib.suppress(TypeError):  # Other arguments are left to Python.
                    drawn = convert(draw(*args, **kwargs))
                    made.append(name)
                    return drawn
            return plain(*args, **kwargs)

        return function

    with contextlib.ExitStack() as stack:
        for (owner, name), draw in _DRAWS.items():
            function = standing_in(name, getattr(owner, name), draw)
            stack.enter_context(mock.patch.object(owner, name, function))
        yield made
