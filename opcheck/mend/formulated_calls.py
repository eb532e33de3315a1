"""A build that is captured with a formulation in place of one of torch's functions."""

import contextlib
import functools
from typing import Any
from unittest import mock

import torch

from opcheck.mend.build import Build
from opcheck.mend.formulations import formulations_for


def with_formulated(build: Build, name: str) -> Build | None:
    """None if ``torch.NAME`` has no formulation, or has been replaced already."""
    packet = getattr(torch.ops.aten, name, None) if hasattr(torch, name) else None
    overloads = [getattr(packet, each) for each in packet.overloads()] if packet else []
    formulations = [each for op in overloads for each in formulations_for(op)]
    patched = (getattr(each, "args", ())[:2] for each in build.plan.while_capturing)
    if not formulations or (torch, name) in patched:
        return None
    plain = getattr(torch, name)

    def first_that_serves(*args: Any, **kwargs: Any) -> Any:
        for each in formulations:
            with contextlib.suppress(NotImplementedError):
                return each.function(*args, **kwargs)
        return plain(*args, **kwargs)

    patch = functools.partial(mock.patch.object, torch, name, first_that_serves)
    done = f"captured with torch.{name} written as {formulations[0].name}"
    return build.changed(done, plan=build.plan.captured_with(patch))
