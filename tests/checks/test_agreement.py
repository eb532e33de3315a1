"""Files judged on many real inputs, by the task's own measure."""

import itertools
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from onnxruntime.quantization import QuantType
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import opcheck
from opcheck.judge.tally import Score, Tally
from opcheck.results import rules
from tests import files
from tests.data import Classifier, decibels, exported, flips, outputs_of, samples
from tests.files import compare
from tests.support import Function, command, fails

slow = pytest.mark.slow
X = samples(200)
EXAMPLE, ONES = (X[:2],), X.split(1)


def int8(model, example=X[:2], outputs=None):
    # Signed weights would saturate on a CPU without VNNI.
    return files.dynamic_int8(exported(model, example, outputs), weight_type=QuantType.QUInt8)


def test_the_figures_are_a_plain_loops_and_the_worst_inputs_replay():
    model = Classifier(outlier=60)
    path = int8(model)
    changed = flips(model, path, ONES)
    report = compare(model, EXAMPLE, path, inputs=iter(ONES), reproductions=True)

    run, found = report.runs[0], report.runs[0].agreement
    assert (found.measure, found.count, found.changed) == ("top label", 200, len(changed))
    assert found.low < found.value == (200 - len(changed)) / 200 < 0.95
    assert list(found.worst) == changed[:10]
    assert found.answers[0].expected_answer == str(int(model(X[changed[0]]).argmax()))
    assert run.precision.outputs[0].snr_db == pytest.approx(decibels(model, path, ONES), abs=0.1)
    assert (report.status, run.whole_model.rule_id) == (1, rules.ANSWERS_CHANGE.id)
    assert "changes too many answers" in str(report) and "layers.1" in str(report)

    report.save("log.sarif")
    assert opcheck.Report.load("log.sarif").runs[0].agreement == found
    again = compare(model, EXAMPLE, path, inputs=found.reproduction).runs[0].agreement
    assert (again.count, again.value) == (10, 0)
    assert not report.redacted().runs[0].agreement.answers[0].expected_answer


def test_a_noisy_file_that_keeps_its_answers_passes_and_is_told_to_exclude_nothing():
    model = Classifier(outlier=150)
    scores = model(X).topk(2).values
    clear = X[(scores[:, 0] - scores[:, 1]).argsort(descending=True)[:40]].split(1)
    path = int8(model)
    assert not flips(model, path, clear) and fails(compare(model, EXAMPLE, path))

    report = compare(model, EXAMPLE, path, inputs=list(clear))
    assert files.is_clean(report) and report.runs[0].agreement.worst == ()
    assert "too few inputs to be sure" in str(report) and "nodes_to_exclude" not in str(report)


@slow
def test_a_loader_is_counted_by_its_samples_without_its_labels_at_the_files_fixed_batch():
    model = Classifier(outlier=20)
    path = files.dynamic_int8(files.traced(model, (X[:8],), input_names=["x"]))
    loader = DataLoader(TensorDataset(X[:100], torch.arange(100)), batch_size=24)
    found = compare(model, (X[:8],), path, inputs=loader).runs[0].agreement

    filled = [*X[:96].split(8), X[96:100].repeat(2, 1)]
    assert found.count == 100
    assert list(found.worst) == [at for at in flips(model, path, filled) if at < 100][:10]


@slow
def test_the_users_limit_and_metric_replace_the_built_in_ones():
    model = Classifier(outlier=60)
    path = int8(model)
    assert files.is_clean(compare(model, EXAMPLE, path, inputs=ONES, min_agreement=0.5))

    def near(actual, expected):
        return float((actual - expected).abs().max() < 0.5)

    found = compare(model, EXAMPLE, path, inputs=ONES, metric=near).runs[0].agreement
    share = ((outputs_of(path, ONES) - model(X)).abs().amax(1) < 0.5).float().mean()
    assert "near" in found.measure and found.value == pytest.approx(float(share))
    with pytest.raises(opcheck.InputError, match=r"input set 0.*gives 2\.0"):
        compare(model, EXAMPLE, path, inputs=ONES, metric=lambda actual, expected: 2)
    with pytest.raises(opcheck.InputError, match="real inputs"):
        compare(model, EXAMPLE, path, min_agreement=0.9)


@slow
def test_a_few_inputs_leave_the_verdict_to_the_decibels():
    model = Classifier(outlier=400)
    report = compare(model, EXAMPLE, int8(model), inputs=ONES[:5])
    assert report.runs[0].whole_model.rule_id == rules.TOO_NOISY.id
    assert report.runs[0].agreement.count == 5 and "too few inputs" in str(report)


@slow
def test_a_wrong_node_is_an_error_though_no_answer_changes():
    def scaled(by):
        return nn.Sequential(Classifier(), Function(lambda x: x * by))

    report = compare(scaled(1.5), EXAMPLE, int8(scaled(3.0)), inputs=ONES, min_agreement=0.9)
    assert report.runs[0].agreement.value > 0.9 and report.status == 1


@pytest.mark.parametrize("how", ["compare", pytest.param("check", marks=slow)])
def test_a_float32_file_must_match_on_every_input(how):
    from onnxscript import opset20 as op

    late = torch.stack([X[at] * (100 if at in (70, 150) else 1) for at in range(200)]).split(1)
    model = Function(torch.abs)
    if how == "compare":
        path = exported(Function(lambda x: x.abs().clamp(max=50)), X[:1])
        report = compare(model, (X[:1],), path, inputs=iter(late))
    else:
        table = {torch.ops.aten.abs.default: lambda x: op.Min(op.Abs(x), 50.0)}
        options = opcheck.Options(inputs=iter(late), probes=["example"])
        report = opcheck.check(
            model.eval(), (X[:1],), options=options, custom_translation_table=table
        )
    found = report.runs[0].agreement
    assert (report.status, found.count, found.worst) == (1, 200, (70, 150))
    assert "input set 70" in fails(report)[0].message


@slow
def test_an_interrupt_gives_a_report_on_what_was_done_and_no_pass():
    def interrupted():
        yield from ONES[:90]
        raise KeyboardInterrupt

    model = Classifier()
    report = compare(model, EXAMPLE, int8(model), inputs=interrupted(), min_agreement=0.5)
    assert (report.status, report.runs[0].agreement.count) == (4, 90)
    assert "interrupted after 90" in str(report)


@slow
def test_a_noisy_file_with_two_inputs_is_not_said_to_have_crossed_names():
    class Sum(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = Classifier(outlier=60)

        def forward(self, x, y):
            return self.inner(x + 2 * y)

    path = files.dynamic_int8(files.traced(Sum(), ONES[:2], input_names=["x", "y"]))
    report = compare(Sum(), ONES[:2], path, inputs=itertools.pairwise(ONES))
    assert report.runs[0].whole_model.rule_id == rules.ANSWERS_CHANGE.id


@slow
@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_ctrl_c_ends_endless_inputs_with_a_log():
    int8(Classifier())
    Path("endless.py").write_text(
        "import itertools, pathlib, torch\n"
        "def inputs():\n"
        "    for count in itertools.count():\n"
        "        if count == 600: pathlib.Path('begun').touch()\n"
        "        yield torch.randn(1, 16)\n"
    )
    words = "compare model.onnx int8.onnx --inputs endless.py:inputs --min-agreement 0.5"
    with subprocess.Popen([sys.executable, "-m", "opcheck", *words.split()]) as process:
        while process.poll() is None and not Path("begun").exists():
            time.sleep(0.1)
        process.send_signal(signal.SIGINT)
    assert process.returncode == 4
    assert opcheck.Report.load("reports/int8.sarif").runs[0].agreement.count > 300


@slow
def test_a_loader_with_workers_and_numbers_for_labels_is_a_regression():
    model = nn.Sequential(Classifier(outputs=3))
    loader = DataLoader(TensorDataset(X, samples(200, 3)), 16, shuffle=True, num_workers=1)
    report = compare(model, EXAMPLE, int8(model), inputs=loader)
    found = report.runs[0].agreement
    assert report.ok and (found.measure, found.count) == ("explained variance", 200)


@slow
def test_boxes_are_matched_however_many_each_side_finds():
    class Confident(Detector):
        def forward(self, x):
            boxes, scores, labels = (each[0] for each in super().forward(x))
            return tuple(each[scores > 0.9] for each in (boxes, scores, labels))

    torch.manual_seed(0)
    model = Confident(packed=False)
    free = {name: [0] for name in "abc"}
    path = files.traced(model, (X[:1],), output_names=list(free), dynamic_axes=free)
    path = files.dynamic_int8(path, weight_type=QuantType.QUInt8)
    report = compare(model, (X[:1],), path, inputs=ONES, min_agreement=0.9)
    found = report.runs[0].agreement
    assert report.ok and "boxes" in found.measure and "1 unmatched" in str(found.answers)


class Detector(nn.Module):
    def __init__(self, packed):
        super().__init__()
        self.head, self.packed = nn.Linear(16, 12 * 7), packed

    def forward(self, x):
        y = (self.head(x) * 3).reshape(-1, 12, 7).sigmoid()
        boxes, scores = y[..., :4] * 100 + 20, y[..., 4:]
        if self.packed:
            return torch.cat([boxes, scores], 2).transpose(1, 2)
        return boxes, *scores.max(2)


def looked_up(width):
    return nn.Sequential(nn.Embedding(50, 32), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, width))


def convolved(channels):
    return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, channels, 1))


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.noise = convolved(3)

    def forward(self, x):
        return x - self.noise(x)


IDS, IMAGES = samples(40, 9).mul(10).abs().long() % 50, samples(40, 3, 12, 12)
TASKS = {
    "cosine similarity": (lambda: nn.Sequential(Classifier(outputs=96)), X),
    "explained variance": (lambda: Classifier(outputs=1), X),
    "top label per token": (lambda: looked_up(7), IDS),
    "KL and top token": (lambda: looked_up(50), IDS),
    "top label per pixel": (lambda: convolved(5), IMAGES),
    "explained variance of images": (Denoiser, IMAGES),
    "matched boxes": (lambda: Detector(packed=False), X),
    "matched boxes in one output": (lambda: Detector(packed=True), X),
}


@slow
@pytest.mark.parametrize("task", TASKS)
def test_the_measure_is_chosen_from_the_outputs(task):
    torch.manual_seed(0)
    with torch.no_grad():
        model, data = TASKS[task][0]().eval(), TASKS[task][1]
        path = int8(model, data[:2])
        found = compare(model, (data[:2],), path, inputs=data.split(1)).runs[0].agreement
        actual, expected = outputs_of(path, data.split(1)), model(data)

    assert found.measure.split()[:2] == task.split()[:2] and 0.9 < found.value <= 1
    if "per" in task or "KL" in task:
        axis = 1 if "pixel" in task else 2
        same = actual.argmax(axis) == expected.argmax(axis)
        assert found.measure == task and found.value == pytest.approx(float(same.float().mean()))
    if "KL" in task:
        terms = expected.softmax(2) * (expected.log_softmax(2) - actual.log_softmax(2))
        assert found.kl == pytest.approx(float(terms.sum(2).mean()), rel=0.02)
    if "cosine" in task:
        assert found.value == pytest.approx(float(torch.cosine_similarity(actual, expected).mean()))


@pytest.mark.parametrize(
    ("changed", "count", "low"), [(0, 59, 0.9505), (1, 120, 0.9611), (10, 100, 0.8363)]
)
def test_the_bound_is_the_exact_binomial_one(changed, count, low):
    tally = Tally()
    for at in range(count):
        tally.add(Score(at >= changed))
    assert tally.low == pytest.approx(low, abs=2e-4)


@slow
def test_the_command_prints_a_replay_command_that_works_and_the_page_opens_on_the_figure(tmp_path):
    import numpy as np

    int8(Classifier(outlier=60))
    np.savez("data.npz", x=X.numpy(), label=np.arange(200))
    done = command("compare", "model.onnx", "int8.onnx", "--inputs", "data.npz", "--html", "p.html")
    found = opcheck.Report.load("reports/int8.sarif").runs[0].agreement

    assert done.returncode == 1 and f"data.npz[{found.worst[0]}]" in done.stdout
    assert "on 200 inputs, by top label" in (tmp_path / "p.html").read_text(encoding="utf-8")
    assert "Agreement: 0% on 10 inputs" in command(*shlex.split(found.replay_command)[1:]).stdout


@slow
@pytest.mark.parametrize("where", ["jobs", "dask"])
def test_inputs_that_jobs_share_give_the_same_figures(where):
    import numpy as np

    int8(Classifier(outlier=15))
    np.save("data.npy", samples(700).numpy())

    def figures(*flags):
        command("compare", "model.onnx", "int8.onnx", "--inputs", "data.npy", *flags)
        [run] = opcheck.Report.load("reports/int8.sarif").runs
        Path("reports/int8.sarif").unlink()
        return run.status, run.agreement, run.precision.outputs

    alone = figures()
    assert alone[1].count == 700 and max(alone[1].worst) > 256
    if where == "jobs":
        assert figures("-j", "2") == alone
        return
    distributed = pytest.importorskip("distributed")
    settings = {
        "processes": False,
        "protocol": "tcp",
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **settings) as cluster:
        assert figures("--scheduler", cluster.scheduler_address) == alone
