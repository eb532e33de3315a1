"""What mending costs: BERT with a planted wrong GELU, beside a plain export of the right one.

Exits with 1 if mending takes over 3.5 times the export, or the mended file runs over 5% slower.
With the argument ``small``, a BERT of one layer with random weights stands in.
"""

import sys
import tempfile
from pathlib import Path

import torch

import opcheck
from benchmarks import architectures, pretrained
from benchmarks.speed import medians, onnxruntime

MOST_TIMES_EXPORT = 3.5
MOST_TIMES_RUN = 1.05
RUNS = 40


def main(small):
    model, args, _ = architectures.roberta() if small else pretrained.bert()
    table = {torch.ops.aten.gelu.default: pretrained.tanh_gelu}
    with tempfile.TemporaryDirectory() as folder:
        right, mended = Path(folder, "right.onnx"), Path(folder, "mended.onnx")

        def export():
            torch.onnx.export(model, args, right)

        def mend():
            report = opcheck.fix(model, args, mended, custom_translation_table=table)
            changed = {change.op for change in report.runs[0].mending.changes}
            if not report.ok or changed != {"aten.gelu.default"}:
                raise SystemExit(f"Not mended as it should be:\n{report}")

        medians(export, repeats=1)
        exporting, mending = medians(export, mend, repeats=1 if small else 3)
        right_run, mended_run = medians(
            *(runner(each, args) for each in (right, mended)), repeats=RUNS
        )

    times_export, times_run = mending / exporting, mended_run / right_run
    print(f"Plain export {exporting:.1f} s, fix {mending:.1f} s: {times_export:.2f} times")
    print(
        f"One run {right_run * 1e3:.1f} ms, mended {mended_run * 1e3:.1f} ms: {times_run:.3f} times"
    )
    return 0 if times_export <= MOST_TIMES_EXPORT and times_run <= MOST_TIMES_RUN else 1


def runner(path, args):
    options = onnxruntime.SessionOptions()
    # The two sessions take turns, and the idle one must not keep a core busy.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(path, options)
    feeds = {each.name: x.numpy() for each, x in zip(session.get_inputs(), args, strict=True)}
    return lambda: session.run(None, feeds)


if __name__ == "__main__":
    sys.exit(main("small" in sys.argv))
