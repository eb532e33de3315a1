"""The page, in a real browser. OPCHECK_CHROMIUM names one that is not on the PATH."""

import os
import shutil
from pathlib import Path

import pytest
from IPython.core.formatters import DisplayFormatter
from msgspec.structs import replace
from playwright.sync_api import expect, sync_playwright

from opcheck import Report
from opcheck.reporting.picture import engine
from opcheck.results import rules
from opcheck.results.records import Baseline, Sweep
from tests import logs
from tests.drawn import MARKUP, ONNX, decoder, full_of_markup

FAULTY = decoder(failing=["mlp_1_3", "mlp_2_0"])
ROWS = "#node-table tbody tr"


@pytest.fixture(scope="module")
def browser():
    found = map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))
    executable = os.environ.get("OPCHECK_CHROMIUM") or next(filter(None, found), None)
    if not executable:
        pytest.skip("no Chromium on the PATH or in OPCHECK_CHROMIUM")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


@pytest.fixture
def page(browser):
    """Any message in the console, dialog or request for more than the page fails the test."""
    page, complaints = browser.new_page(), []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda complaint: complaints.append(complaint))
    own = Path("report.html").resolve().as_uri()
    page.on("request", lambda request: request.url == own or complaints.append(request.url))
    yield page
    page.close()
    assert complaints == []


def visit(page, *runs):
    Report(runs).save_html("report.html")
    page.goto(Path("report.html").resolve().as_uri())


def box(page, label):
    return page.locator("#scene").get_by_role("button", name=label, exact=True)


def test_it_opens_on_the_answer_and_then_gives_the_evidence(page):
    Path("model.py").write_text("def forward(x):\n    x = x * 2\n    y = gelu(x)\n    return y\n")
    visit(page, decoder(failing=["mlp_1_3"]))
    expect(page.locator("h1")).to_have_text("The export is wrong")
    for text in (logs.GELU, "model.py:3", "y = gelu(x)", "custom_translation_table"):
        expect(page.locator("#answer")).to_contain_text(text)
    expect(page.locator(".stages [aria-current]")).to_have_text("translation")
    card = page.locator("#finding-1")
    expect(card.locator(".line")).to_have_count(4)
    expect(card.locator(".values td")).to_have_text(["[0, 3]", "1.2345001", "1.2659159", "0.00012"])
    expect(card.locator(".histogram .fail span")).to_have_text(["0", "1", "2", "0"])
    expect(card).to_contain_text(ONNX)
    expect(card).to_contain_text("python ./repros/gelu-1/repro.py")


def test_the_table_filters_searches_and_sorts(page):
    visit(page, FAULTY)
    expect(page.locator("#shown")).to_have_text("Showing 50 of 121.")
    page.get_by_role("button", name="fail 2").click()
    expect(page.locator(f"{ROWS} .link")).to_have_text(["mlp_1_3", "mlp_2_0"])
    page.get_by_role("button", name="fail 2").click()
    page.get_by_role("searchbox").fill("ATEN.gelu layers.3")
    expect(page.locator(ROWS)).to_have_count(15)
    for first in ("mlp_3_0", "mlp_3_14"):
        page.get_by_role("button", name="Node", exact=True).click()
        expect(page.locator(f"{ROWS} .link").first).to_have_text(first)
    page.locator(f"{ROWS} .link").first.click()
    page.get_by_role("button", name="Show in the graph").click()
    expect(box(page, "mlp_3_14: pass")).to_be_in_viewport()


def test_a_click_on_a_failing_node_shows_its_result(page):
    visit(page, FAULTY)
    page.get_by_role("button", name="Fit").click()
    box(page, "mlp_2_0: fail").click()
    expect(page.locator("#inspector h3")).to_contain_text("mlp_2_0")
    expect(page.locator("#inspector")).to_contain_text("1.2659159 instead of 1.2345001")
    page.get_by_role("link", name="Open the finding").click()
    expect(page.locator("#finding-1 > summary")).to_be_focused()


def test_the_graph_pans_zooms_and_opens_by_mouse_and_keyboard(page):
    visit(page, FAULTY)
    node = box(page, "mlp_1_3: fail")
    node.hover()
    before = node.bounding_box()
    page.mouse.down()
    page.mouse.move(before["x"] + before["width"] / 2 + 40, before["y"], steps=4)
    page.mouse.up()
    assert node.bounding_box()["x"] == pytest.approx(before["x"] + 40, abs=2)
    page.locator("#canvas").press("+")
    assert node.bounding_box()["width"] == pytest.approx(before["width"] * 1.25, abs=2)
    box(page, "layers.0: 30 pass").press("Enter")
    expect(page.locator("#trail button")).to_have_text(["Whole graph", "layers.0"])
    box(page, "attention_0_2: pass").press("Enter")
    expect(page.locator("#inspector")).to_contain_text("matches PyTorch")
    page.get_by_role("button", name="Next failure").press("Enter")
    expect(node).to_have_attribute("aria-pressed", "true")


def test_it_follows_the_colour_scheme_and_fits_a_narrow_window(page):
    page.set_viewport_size({"width": 360, "height": 700})
    page.emulate_media(color_scheme="dark")
    visit(page, FAULTY)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    expect(page.locator("body")).to_have_css("background-color", "rgb(16, 19, 25)")
    page.locator("#theme").click()
    expect(page.locator("body")).to_have_css("background-color", "rgb(245, 246, 248)")


def test_the_users_text_stays_text(page):
    visit(page, full_of_markup())
    for part in ("#answer .op", ".source .line", "#inspector pre"):
        expect(page.locator(part)).to_have_text(MARKUP)
    expect(page.locator("img")).to_have_count(0)


@pytest.mark.parametrize(
    ("runs", "headline"),
    [
        ([decoder(1, 2)], "No fault found"),
        ([logs.run(logs.model_fail(stage="new", rule=rules.EXPORT_FAILED))], "The export fails"),
        ([logs.run(logs.fail(suppression="ours"))], "No fault found but the known ones"),
        (
            [logs.run(logs.fail(findings=[logs.finding(probe="edge")]))],
            "No error found, but there are warnings",
        ),
        ([logs.run(logs.ok(), errors=("OSError",))], "The check is incomplete"),
        ([logs.run(logs.bypass())], "Nothing was checked"),
        ([], "Nothing was checked"),
        ([FAULTY, replace(decoder(), runtime="openvino")], "The export is wrong on onnxruntime"),
    ],
)
def test_the_headline_is_the_answer(page, runs, headline):
    visit(page, *runs)
    expect(page.locator("h1")).to_have_text(headline)


def test_a_suite_lists_its_models_and_starts_at_the_wrong_one(page):
    visit(page, replace(decoder(1, 2, model="Clean"), stale_entries=("aten.relu",)), FAULTY)
    expect(page.locator("h1")).to_have_text("1 of 2 exports is wrong")
    expect(page.locator("#answer .notice")).to_contain_text("aten.relu")
    expect(page.locator("#models tbody tr")).to_contain_text(["export is wrong", "no fault found"])
    expect(page.locator("#inspector h3")).to_contain_text("mlp_1_3")
    page.get_by_label("Model to list").select_option(label="Clean on onnxruntime")
    expect(page.locator(ROWS)).to_have_count(5)


def test_a_sweep_has_a_grid_whose_cells_lead_to_their_samples(page):
    translated = (logs.GELU, "aten.cos.default")
    single = logs.sweep(logs.sampled(logs.ok, "gelu[0]"), logs.sampled(logs.ok, "a", "aten.abs"))
    half = logs.sweep(logs.sampled(logs.fail, "gelu[0]"), logs.sampled(logs.ok, "gelu[1]"))
    visit(
        page, single, replace(half, sweep=Sweep(dtype="float16", opset=20, translated=translated))
    )
    expect(page.locator("h1")).to_have_text("Faults in 1 of 2 ops")
    grid = page.locator(".grid").first
    expect(grid.locator("thead")).to_contain_text("float16, opset 201 of 2 overloads (50%)")
    expect(grid.locator("td")).to_have_text(["1 pass", "1 fail, 1 pass"])
    grid.get_by_role("button", name="1 fail").click()
    expect(page.locator(f"{ROWS} .link")).to_have_text(["gelu[0]/node", "gelu[1]/node"])


def test_a_diff_leads_with_what_is_new(page):
    baseline = Baseline(versions={"torch": ("2.13", "2.14")}, fixed=(logs.fail("cos"),))
    old, new = logs.fail("old", change="unchanged"), logs.fail("sin", "aten.sin", change="new")
    visit(page, logs.run(old, new, logs.bypass("big", change="lost"), baseline=baseline))
    expect(page.locator("h1")).to_have_text("2 regressions since the baseline")
    expect(page.locator("#answer .op")).to_have_text("aten.sin")
    expect(page.locator("#changes td")).to_have_text([*"1111", "torch 2.13 → 2.14"])
    expect(page.locator(".card .tag")).to_have_text(["new", "no longer checked", "unchanged"])


def test_a_report_shows_itself_in_a_notebook(page):
    shown, _ = DisplayFormatter().format(Report((FAULTY,)))
    page.set_content(shown["text/html"])
    frame = page.frame_locator("iframe")
    frame.get_by_role("link", name="Graph").click()
    expect(frame.locator("#inspector h3")).to_contain_text("mlp_1_3")
    expect(frame.locator("h1")).to_have_text("The export is wrong")


def test_the_page_outlives_a_layout_that_does_not_finish(page, monkeypatch):
    monkeypatch.setattr(engine, "SECONDS", 0.001)
    visit(page, FAULTY)
    expect(page.locator("#graph")).to_contain_text("Graphviz did not finish")
    page.locator("#finding-1").get_by_role("button", name="mlp_2_0").click()
    expect(page.locator(ROWS)).to_have_count(1)


def test_the_page_of_two_thousand_nodes_is_small():
    Report((decoder(34, 30, failing=["mlp_20_7"]),)).save_html("report.html")
    assert Path("report.html").stat().st_size < 1_000_000
