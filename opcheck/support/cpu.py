"""The processor, on which the sums of int8 kernels depend."""

import contextlib
import platform
import re
from pathlib import Path


def cpu_name() -> str:
    """Only Linux tells whether an x86 one has VNNI."""
    with contextlib.suppress(OSError):
        info = Path("/proc/cpuinfo").read_text(encoding="utf-8", errors="replace")
        if (name := re.search(r"model name\s*: (.+)", info)) and platform.machine() == "x86_64":
            return f"{name[1]}, {'with' if 'vnni' in info else 'without'} VNNI"
    return platform.processor() or platform.machine()
