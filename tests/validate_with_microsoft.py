"""Runs Microsoft's SARIF validator, offline, on fresh logs. Used by ``nox -s sarif``."""

import json
import os
import subprocess
import sys
from pathlib import Path

import torch

from opcheck import Report
from opcheck.baselines.diff import compared
from tests.drawn import mended, quantized
from tests.reporting.test_sarif import TABLE, Mixed
from tests.support import Mlp, check, randn

# This rule would fetch every URL in the log.
OFFLINE = """<Properties>
  <Properties Key="SARIF2006.UrisShouldBeReachable.Options">
    <Property Key="RuleEnabled" Value="Disabled"/>
  </Properties>
</Properties>
"""


def main(validator, schema, folder):
    reports = {
        "mixed": check(Mixed(), randn(2, 3), table=TABLE),
        "clean": check(Mlp(), randn(2, 8)),
        "raised": check(lambda x: torch.cumprod(x, 0), randn(3)),
    }
    reports["night"] = compared(reports["mixed"], Report((quantized(), mended())))
    for name, report in reports.items():
        report.save(folder / f"{name}.sarif")
    (folder / "offline.xml").write_text(OFFLINE)
    logs = [folder / f"{name}.sarif" for name in reports]
    output = folder / "findings.sarif"
    settings = ["-j", schema, "-c", folder / "offline.xml", "--log", "ForceOverwrite"]
    subprocess.run(
        [validator, "validate", *logs, *settings, "-o", output],
        env={**os.environ, "DOTNET_CLI_TELEMETRY_OPTOUT": "1"},
        check=True,
    )
    # It exits with 0 whatever it finds.
    (run,) = json.loads(output.read_bytes())["runs"]
    errors = [result for result in run.get("results", []) if result.get("level") == "error"]
    print(f"{len(errors)} errors, {len(run.get('results', [])) - len(errors)} lesser findings")
    return 1 if errors or not run["invocations"][0]["executionSuccessful"] else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2], Path(sys.argv[3])))
