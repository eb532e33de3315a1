"""A real upgrade: a baseline made with an older onnxscript, against the installed one.

    python benchmarks/upgrade.py [OLDER_VERSION]

The older release goes into a temporary folder, so the environment stays as it is.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

OLDER_VERSION = "0.6.0"
SUITE = Path(__file__).with_suffix(".toml")


def gru():
    import torch

    torch.manual_seed(0)
    return torch.nn.GRU(4, 8).eval(), (torch.randn(5, 2, 4),)


def histogram():
    import torch

    class Histogram(torch.nn.Module):
        def forward(self, x):
            return torch.histc(x.sigmoid(), bins=8, min=0, max=1)

    torch.manual_seed(0)
    return Histogram().eval(), (torch.randn(64),)


def pooling():
    """Wrong with both releases, so the diff must keep quiet about it."""
    import torch

    torch.manual_seed(0)
    return torch.nn.AvgPool2d(2, divisor_override=3).eval(), (torch.randn(1, 1, 4, 4),)


def main(version=OLDER_VERSION):
    with tempfile.TemporaryDirectory() as folder:
        packages, old, new = (Path(folder, name) for name in ("packages", "old.sarif", "new.sarif"))
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", packages]
        subprocess.run([*pip, f"onnxscript=={version}"], check=True)
        opcheck = [sys.executable, "-m", "opcheck"]
        for log, extra in ((old, {"PYTHONPATH": str(packages)}), (new, {})):
            command = [*opcheck, "suite", SUITE, "-o", log]
            subprocess.run(command, env=os.environ | extra, stdout=subprocess.DEVNULL, check=False)
        return subprocess.run([*opcheck, "diff", old, new], check=False).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
