"""Where the runtimes that people deploy to are installed, and whether they are."""

import functools
import os

import pytest

from opcheck import InputError
from opcheck.runtimes.worker.client import Worker
from tests.support import PROJECT

OLD_PYTHON = os.environ.get("OPCHECK_OLD_ONNXRUNTIME", "")
"""An environment with ONNX Runtime 1.17, which ``nox -s runtimes`` makes."""

_OPTIONS = {
    "web": ("web", {"project": str(PROJECT)}),
    "webgpu": ("webgpu", {}),
    "opencv": ("opencv", {}),
    "old": ("onnxruntime", {"python": OLD_PYTHON}),
}


@functools.cache
def _why_missing(name):
    try:
        with Worker(*_OPTIONS[name]) as worker:
            worker.describe()
    except InputError as error:
        return str(error)
    return ""


def on(name):
    """The fields of ``Options`` for a runtime. Where it is missing, the test is skipped."""
    if why := _why_missing(name):
        (pytest.fail if OLD_PYTHON else pytest.skip)(why)
    runtime, options = _OPTIONS[name]
    return {"runtime": runtime, "runtime_options": options}
