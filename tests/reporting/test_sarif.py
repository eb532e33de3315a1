import json
import os
from pathlib import Path

import jsonschema
import pytest
import torch
from onnxscript import opset20 as op

import opcheck
from opcheck.results import rules
from tests.support import PROJECT, WRONG_GELU, aten, check, randn


class Mixed(torch.nn.Module):
    """A pass, a bypass, a plain fail, a fail with NaN, and one whose error text has braces."""

    def __init__(self):
        super().__init__()
        self.activation = torch.nn.GELU()

    def forward(self, x):
        y = self.activation(x.exp())
        return y, torch.empty_like(x), x.abs(), x.neg()


TABLE = {
    **WRONG_GELU,
    aten.abs.default: lambda x: op.Sqrt(x),
    aten.neg.default: lambda x: op.Reshape(x, op.Add(op.Shape(x), 1)),
}


@pytest.fixture(scope="module")
def report():
    return check(Mixed(), randn(2, 3), table=TABLE)


@pytest.fixture
def log(report):
    report.save("log.sarif")

    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(Path("log.sarif").read_text(encoding="utf-8"), parse_constant=refuse)


def results_by_node(log):
    return {result["properties"].get("node"): result for result in log["runs"][0]["results"]}


def test_the_log_follows_the_official_schema(log):
    schema = os.environ.get("OPCHECK_SARIF_SCHEMA")
    if not schema:
        pytest.skip("OPCHECK_SARIF_SCHEMA does not give the schema's path")

    jsonschema.Draft4Validator(json.loads(Path(schema).read_bytes())).validate(log)


def test_a_saved_log_loads_back_equal(report, log):
    assert opcheck.Report.load("log.sarif") == report


def test_kinds_levels_and_first_words(log):
    results = results_by_node(log)

    shown = {
        node: (results[node]["kind"], results[node]["level"], results[node]["message"]["text"][:4])
        for node in ("exp", "empty_like", "gelu")
    }
    assert shown == {
        "exp": ("pass", "none", "Pass"),
        "empty_like": ("notApplicable", "none", "Bypa"),
        "gelu": ("fail", "error", "Fail"),
    }
    assert results["exp"]["locations"] == [{"physicalLocation": {"artifactLocation": {"uri": ""}}}]
    assert results["empty_like"]["properties"]["reason"] == "uninitialised"


def test_a_fail_carries_its_context(log):
    gelu = results_by_node(log)["gelu"]

    properties = gelu["properties"]
    assert (properties["scope"], properties["verdict"]) == ("node", "fail")
    assert (properties["stage"], properties["probe"]) == ("translation", "example")
    assert (properties["module"], properties["onnxOps"]) == ("activation", ["Gelu"])
    assert properties["inputs"] == ["float32[2, 3]"]
    region = gelu["locations"][0]["physicalLocation"]["region"]
    assert region["snippet"]["text"] == "y = self.activation(x.exp())"
    assert gelu["stacks"][0]["message"]["text"]
    assert len(gelu["stacks"][0]["frames"]) == 2


def test_nothing_that_the_viewer_garbles(log):
    for result in log["runs"][0]["results"]:
        assert not any(mark in result["message"]["text"] for mark in ("{", "}", "]("))
        lists = [value for value in result["properties"].values() if isinstance(value, list)]
        assert not any(isinstance(item, dict) for items in lists for item in items)


def test_the_run_records_rules_versions_and_the_graph(log):
    (run,) = log["runs"]

    described = {rule["id"]: rule for rule in run["tool"]["driver"]["rules"]}
    assert all(described[result["ruleId"]]["help"]["text"] for result in run["results"])
    properties = run["properties"]
    assert (properties["formatVersion"], properties["seed"]) == (2, 0)
    assert properties["versions"]["torch"] == torch.__version__
    graph = {node["name"]: node for node in properties["graph"]}
    assert (graph["x"]["role"], graph["exp"]["inputs"]) == ("input", ["x"])
    assert graph["exp"]["values"][0]["shape"] == [2, 3]
    assert graph["exp"]["location"]["line"] == graph["gelu"]["location"]["line"]


def test_stages_probes_and_keys_from_a_later_release_are_accepted(log):
    results_by_node(log)["gelu"]["properties"].update(stage="linker", probe="fuzz", novelty=1)
    Path("later.sarif").write_text(json.dumps(log))

    loaded = opcheck.Report.load("later.sarif")

    assert ("linker", "fuzz") in [(result.stage, result.probe) for result in loaded.results]


def test_a_log_in_format_1_opens_whole():
    stored = PROJECT / "tests" / "stored" / "format-1.sarif"
    loaded = opcheck.Report.load(stored)
    loaded.save("again.sarif")

    assert [result.op for result in loaded.results if result.mismatch] == [
        "aten.avg_pool2d.default",
        None,
    ]
    assert opcheck.Report.load("again.sarif") == loaded


def test_every_rule_is_in_the_manual():
    manual = (PROJECT / "docs" / "reading-a-report.md").read_text(encoding="utf-8")

    assert [
        rule.id for rule in rules.RULES.values() if f"{rule.id} `{rule.name}`" not in manual
    ] == []
