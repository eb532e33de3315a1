"""Counts how opcheck's verdicts and the plain runs agree: ``python -m ...tally FOLDER``."""

import sys
from collections import Counter
from pathlib import Path

from benchmarks.trial import plain, steps

# The ratios under which the manual calls a narrow file wrong.
LIMITS = {"float16": 20, "int8": 14}
AGREED = ("right", "wrong", "no file to compare")


def outcome(folder, step):
    record, settled = steps.read(folder, step), steps.read(folder, f"{step}.plain")
    if "skipped" in record:
        return "no file to compare"
    if "unfinished" in record or settled is None:
        return "UNFINISHED"
    if record["status"] > 1:
        return f"STATUS {record['status']}"
    if plain.is_right(settled, LIMITS.get(step, plain.FLOAT32_DB)):
        return "FALSE ALARM" if record["status"] else "right"
    return "wrong" if record["status"] else "MISS"


def main(root):
    status = 0
    for step in ("check", "fix", *steps.COMPARED):
        folders = sorted(record.parent for record in root.glob(f"*/{step}.json"))
        outcomes = {folder.name: outcome(folder, step) for folder in folders}
        counts = ", ".join(f"{n} {kind}" for kind, n in Counter(outcomes.values()).most_common())
        print(f"{step}, {len(folders)} models: {counts}")
        for name, kind in outcomes.items():
            if kind not in AGREED:
                status = 1
                print(f"  {kind}: {name}")
    return status


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
