"""The environment of the Python processes that opcheck starts."""

import os
import sys
import sysconfig


def child_environment() -> dict[str, str]:
    """A child finds the same packages as this process, and sends no telemetry."""
    # First, or a queue.py beside the user's model would take the standard module's place.
    standard = sysconfig.get_path("stdlib")
    entries = [standard, os.path.join(standard, "lib-dynload"), *filter(None, sys.path)]
    return {
        **os.environ,
        "ORT_DISABLE_TELEMETRY": "1",
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, entries)),
    }
