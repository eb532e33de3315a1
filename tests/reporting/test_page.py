"""The page, in real browsers. OPCHECK_CHROMIUM and OPCHECK_FIREFOX name ones off the PATH."""

import os
import shutil
import zipfile
from pathlib import Path

import pytest
from IPython.core.formatters import DisplayFormatter
from msgspec.structs import replace
from playwright.sync_api import expect, sync_playwright

from opcheck import Report
from opcheck.baselines.diff import compared
from opcheck.batch.jobs.job import Job, failure
from opcheck.reporting.picture import engine
from opcheck.results import messages, rules
from opcheck.results.agreement import Agreement
from opcheck.results.mending import Attempt, Mending
from opcheck.results.records import Baseline, Sweep
from opcheck.results.steps import Steps
from tests import logs
from tests.drawn import MARKUP, MISMATCH, ONNX, decoder, full_of_markup, mended, quantized
from tests.support import PROJECT

FAULTY = decoder(failing=["mlp_1_3", "mlp_2_0"])
PROGRAMS = {
    "chromium": ("chromium", "chromium-browser", "google-chrome"),
    "firefox": ("firefox", "firefox-esr"),
}
ROWS = "#node-table tbody tr"


@pytest.fixture(
    scope="module", params=["chromium", pytest.param("firefox", marks=pytest.mark.slow)]
)
def browser(request):
    found = filter(None, map(shutil.which, PROGRAMS[request.param]))
    variable = f"OPCHECK_{request.param.upper()}"
    if not (executable := os.environ.get(variable) or next(found, None)):
        pytest.skip(f"no {request.param} on the PATH or in {variable}")
    # This channel drives a stock Firefox, rather than Playwright's patched one.
    channel = "moz-firefox" if request.param == "firefox" else None
    with sync_playwright() as playwright:
        yield getattr(playwright, request.param).launch(executable_path=executable, channel=channel)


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


def visit(page, *runs, attachments=(), fragment=""):
    Report(runs, dict(attachments)).save_html("report.html")
    page.goto(Path("report.html").resolve().as_uri() + fragment)


def only_chromium(page, why):
    if page.context.browser.browser_type.name != "chromium":
        pytest.skip(why)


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
    page.locator("#search").fill("ATEN.gelu layers.3")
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
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    only_chromium(page, "a stock Firefox cannot be told to prefer dark")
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
            "No error found, but see the warnings",
        ),
        (
            [logs.run(logs.ok(), errors=("OSError",))],
            "The check is incomplete, because opcheck itself failed",
        ),
        ([logs.run(logs.bypass())], "Nothing was checked"),
        ([], "Nothing was checked"),
        ([FAULTY, replace(decoder(), runtime="openvino")], "The export is wrong on onnxruntime"),
    ],
)
def test_the_headline_is_the_answer(page, runs, headline):
    visit(page, *runs)
    expect(page.locator("h1")).to_have_text(headline)
    assert not runs or f": {headline}.".lower() in str(Report(tuple(runs))).lower()


def test_a_suite_lists_its_models_and_starts_at_the_wrong_one(page):
    visit(page, replace(decoder(1, 2, model="Clean"), stale_entries=("aten.relu",)), FAULTY)
    expect(page.locator("h1")).to_have_text("1 of 2 exports is wrong")
    expect(page.locator("#answer .notice")).to_contain_text("aten.relu")
    expect(page.locator("#models tbody tr")).to_contain_text(["export is wrong", "no fault found"])
    expect(page.locator("#inspector h3")).to_contain_text("mlp_1_3")
    page.get_by_label("Model to list").select_option(label="Clean on onnxruntime")
    expect(page.locator(ROWS)).to_have_count(5)
    expect(page.locator("#verdicts button")).to_have_text(["fail 0", "pass 5"])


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


def night(old, new):
    return compared(Report(old), Report(new)).runs


def test_a_night_leads_with_what_regressed_and_calls_no_wrong_model_right(page):
    still = decoder(1, 2, ["mlp_0_0"], "Still")
    before, after = decoder(2, 2, ["mlp_0_0"], "Swap"), decoder(2, 2, ["attention_1_1"], "Swap")
    visit(page, *night((still, before), (still, after)))
    expect(page.locator("h1")).to_have_text("1 regression since the baseline")
    expect(page.locator("#models .badge")).to_have_text(["regressed", "still wrong"])
    expect(page.locator("#changes .badge.pass")).to_have_count(0)
    expect(page.locator("#changes details")).to_contain_text("lost 1 old fault, but is not clean")
    expect(page.locator("#inspector h3")).to_contain_text("attention_1_1")
    visit(page, *night((still,), (still,)))
    expect(page.locator("h1")).to_have_text("No regression, but it is still wrong")


def test_a_night_of_crashes_does_not_look_complete(page):
    old = tuple(decoder(1, 2, model=name) for name in "ABC")
    died = [failure(Job(name=name, function=""), "it died").runs[0] for name in "BC"]
    visit(page, *night(old, (old[0], *died)))
    expect(page.locator("#regressions li")).to_have_count(2)
    expect(page.locator(".totals")).to_contain_text("Runs checked1 of 3")
    expect(page.locator(".totals")).not_to_contain_text("100%")
    green, rest = (page.locator(f".totals i.{c}").bounding_box() for c in ("pass", "unchecked"))
    assert rest["width"] > 1.5 * green["width"]
    expect(page.locator("#changes tbody tr").first).to_contain_text("unknown")


def test_values_stand_under_their_own_line_and_a_reproduction_comes_whole(page):
    shown = logs.finding(mismatch=MISMATCH, reproduction="repros/a")
    second = logs.fail("second", findings=[shown], location=logs.at("z = gelu(y)", 9))
    files = {"repros/a/repro.py": b"load('inputs.pt')", "repros/a/inputs.pt": b"\0\1"}
    visit(page, logs.run(logs.fail("first"), second), attachments=files)
    expect(page.locator("#finding-1 .line.here")).to_have_text("z = gelu(y)")
    expect(page.locator("#finding-1 h4").first).to_have_text("Values of second")
    expect(page.locator("#finding-1")).to_contain_text("A copy needs inputs.pt")
    only_chromium(page, "a stock Firefox downloads to the user's own folder")
    with page.expect_download() as download:
        page.get_by_role("link", name="the whole reproduction").click()
    with zipfile.ZipFile(download.value.path()) as archive:
        assert {name: archive.read(name) for name in archive.namelist()} == files


@pytest.mark.slow
def test_reasons_redaction_and_a_model_that_does_not_load_are_told_truly(page):
    whole = logs.model_fail("sin", rule=rules.MODEL_ERROR)
    run = logs.run(logs.fail(suppression="we rescale"), logs.ok("sin", location=logs.at()), whole)
    visit(page, *Report((run,)).redacted().runs)
    for text in ("we rescale", "Redacted for sharing", "does not run"):
        expect(page.locator("#answer")).to_contain_text(text)
    expect(page.locator("#inspector")).to_contain_text("failure points here")


def test_the_graph_is_one_stop_for_tab_and_keys_and_back_find_the_way(page):
    visit(page, FAULTY, fragment="#nodes")
    page.locator("#canvas").press("Tab")
    expect(page.locator("#inspector a").first).to_be_focused()
    page.locator("#canvas").press("ArrowDown")
    page.keyboard.press("ArrowDown")
    expect(box(page, "mlp_1_4: pass")).to_be_focused()
    trail = page.locator("#trail button")
    box(page, "layers.0: 30 pass").press("Enter")
    page.keyboard.press("Escape")
    expect(box(page, "layers.0: 30 pass")).to_be_focused()
    page.go_back()
    expect(trail).to_have_text(["Whole graph", "layers.0"])
    page.go_back()
    expect(trail).to_have_text(["Whole graph"])
    page.locator("#find-box").press_sequentially("mlp_3_7")
    page.locator("#find-box").press("Enter")
    expect(page.locator("#inspector h3")).to_contain_text("mlp_3_7")


@pytest.mark.slow
def test_an_address_opens_its_finding_and_the_graph_stays_in_sight(page):
    visit(page, FAULTY, decoder(1, 2, ["attention_0_0"], "Other"), fragment="#finding-2")
    expect(page.locator("#finding-2")).to_have_attribute("open", "")
    page.get_by_role("button", name="Fit").click()
    page.get_by_role("button", name="Next failure").click()
    assert box(page, "mlp_2_0: fail").bounding_box()["width"] > 150
    box(page, "mlp_2_0: fail").click()
    page.mouse.wheel(0, 50_000)
    expect(box(page, "output")).to_be_in_viewport()


@pytest.mark.slow
def test_no_column_of_the_table_is_cut_off(page):
    page.set_viewport_size({"width": 1920, "height": 1080})
    long = {"module": "model.decoder.layers.11.cross_attention.output", "change": "unchanged"}
    place = logs.at(path="modeling_wav2vec2_conformer.py", line=1234)
    failed = logs.fail(
        "scaled_dot_product_attention_11", "aten." + "a" * 40, location=place, **long
    )
    visit(page, logs.run(failed, model="whisper-large-v3-turbo-dynamic"), logs.run(logs.ok()))
    assert page.locator("#nodes .scrolls").evaluate("box => box.scrollWidth <= box.clientWidth")


def test_it_charts_the_costs_of_layers_and_lists_what_was_mended(page):
    visit(page, quantized())
    expect(page.locator("#precision")).to_contain_text("nodes_to_exclude=['MatMul_0', ")
    widths = [bar.bounding_box()["width"] for bar in page.locator(".cost i").all()]
    assert widths[1] / widths[0] == pytest.approx(10 ** (-5.2 / 20), abs=0.01)
    visit(page, mended())
    expect(page.locator("h1")).to_have_text("Mended, and no fault is left")
    expect(page.locator("#mending")).to_contain_text("Decomposed. That is 2 ONNX nodes more.")
    page.locator("#mending").get_by_role("button", name="mlp_0_1").click()
    expect(page.locator("#inspector")).to_contain_text("MendedDecomposed")


def both_say(page, run, text):
    visit(page, run)
    expect(page.locator("#answer")).to_contain_text(text)
    assert text in str(Report((run,)))


def stored(name):
    runs = Report.load(PROJECT / "tests" / "stored" / "structured" / "log.sarif").runs
    return next(run for run in runs if run.model == name)


def test_a_model_that_fails_at_some_sizes_is_not_said_not_to_run(page):
    whole = logs.model_fail(rule=rules.MODEL_ERROR, probe="shapes")
    both_say(page, logs.run(logs.ok(), whole), "fails at some sizes")
    expect(page.locator("main")).not_to_contain_text("does not run")
    both_say(page, logs.run(logs.ok(), logs.model_fail(rule=rules.MODEL_ERROR)), "does not run")


def test_neither_a_lossy_layer_nor_a_model_with_a_failing_node_matches(page):
    both_say(page, stored("int8"), "is close enough for int8")
    page.locator("#search").fill("first")
    page.locator(f"{ROWS} .link").first.click()
    expect(page.locator(".expanded")).to_contain_text("This layer is lossy")
    expect(page.locator(".expanded")).to_contain_text("46.5 dB")
    both_say(page, run := logs.run(logs.fail(), logs.model_ok()), "hides what is wrong")
    assert "matches" not in page.locator("#answer").inner_text() + str(Report((run,)))


def test_a_fix_that_wrote_nothing_is_about_the_model(page):
    mending = Mending(unmended=(Attempt(op=logs.GELU),))
    run = logs.run(logs.fail(), model="fixed", file="fixed.onnx", made_from="Net", mending=mending)
    both_say(page, run, "Net on onnxruntime")
    expect(page).to_have_title("Net on onnxruntime: Not every fault could be mended - opcheck")
    expect(page.locator("#mending")).to_contain_text("fixed.onnx was not written")
    expect(page.locator("#mending")).to_contain_text("has no remedy for this fault")


def test_a_night_has_the_same_counts_on_the_page_and_in_the_terminal(page):
    before = decoder(2, 2, ["attention_0_0", "attention_1_0"])
    [run] = night((before,), (decoder(2, 2, ["mlp_0_0", "mlp_0_1", "mlp_1_0"]),))
    both_say(page, run, "1 regression since the baseline")
    new, lost, fixed, unchanged, _ = page.locator("#changes td").all_inner_texts()
    assert (new, fixed) == ("1", "1")
    assert f"{new} new, {lost} lost, {fixed} fixed, {unchanged} unchanged" in str(Report((run,)))
    known = logs.run(logs.fail(suppression="ours"), logs.fail("sin", "aten.sin"), logs.ok("cos"))
    both_say(page, known, "1 fail, 1 known")


def test_after_mending_a_file_each_button_leads_to_a_node(page):
    visit(page, run := stored("grafted"))
    page.locator("#mending .chips button").click()
    [grafted] = [result.node for result in run.nodes if result.op == "onnx.Relu"]
    expect(page.locator("#inspector h3")).to_contain_text(grafted)
    visit(page, logs.run(logs.ok(), logs.model_fail("gone")))
    expect(page.locator(".chips")).to_have_text("gone")
    expect(page.locator(".chips button")).to_have_count(0)


def test_a_search_without_a_hit_says_so(page):
    visit(page, FAULTY)
    page.locator("#find-box").fill("conv")
    page.locator("#find-box").press("Enter")
    page.locator("#search").fill("conv")
    for status in ("#not-found", "#shown"):
        expect(page.locator(status)).to_have_text("No node has “conv”.")


def test_no_table_overflows_on_a_phone(page):
    page.set_viewport_size({"width": 360, "height": 700})
    runs = FAULTY, replace(FAULTY, runtime="openvino"), stored("int8")
    visit(page, *night(runs, runs))
    page.locator("details").evaluate_all("all => all.forEach((each) => (each.open = true))")
    spare = "all => all.map((box) => box.scrollWidth - box.clientWidth)"
    assert set(page.locator(".scrolls, html").evaluate_all(spare)) == {0}


def test_the_theme_is_remembered(page):
    only_chromium(page, "a stock Firefox cannot be told which scheme to prefer")
    visit(page, decoder(1, 2))
    page.locator("#theme").click()
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", "rgb(16, 19, 25)")


def test_further_lines_stand_apart_from_the_functions_name(page):
    visit(page, logs.run(logs.fail(), logs.fail("other", location=logs.at(line=9))))
    expect(page.locator("#answer")).to_contain_text("in forward and 1 more line")


def first_screen_says(page, runs, *texts):
    """On a laptop, without scrolling, and the terminal says so too."""
    page.set_viewport_size({"width": 1280, "height": 720})
    visit(page, *runs)
    for text in texts:
        expect(page.locator("#answer").get_by_text(text).first).to_be_in_viewport()
        assert text.lower() in str(Report(tuple(runs))).lower()


def test_the_first_screen_says_whether_to_ship_why_not_and_what_to_do(page):
    late = logs.model_fail(probe="steps", advice="Count positions from the past.")
    stepped = logs.run(logs.ok(), late, steps=Steps(count=32, first_wrong=5))
    first_screen_says(page, [stepped], "Do not ship it.", "from step 5 on", "Count positions")

    changed = logs.model_fail(rule=rules.ANSWERS_CHANGE, probe="user", advice="Widen a layer.")
    figures = Agreement(measure="top class", value=0.9, low=0.85, count=200)
    lossy = logs.run(logs.ok(), changed, agreement=figures, file="int8.onnx")
    first_screen_says(page, [lossy], "Do not ship it.", "90% on 200 inputs", "Widen a layer.")

    both = decoder(1, 2), replace(decoder(1, 2, ["mlp_0_0"]), runtime="web")
    safety = "safe to ship on onnxruntime, but not on web"
    first_screen_says(page, both, safety, "is wrong on web", "custom_translation_table")

    first_screen_says(page, [mended()], "It is safe to ship", "Wrote fixed.onnx", "Decomposed.")

    bypassed = messages.bypassed(rules.ILL_CONDITIONED, "model")
    unknown = logs.run(logs.ok(), bypassed, not_compared=True)
    first_screen_says(page, [unknown], "Do not ship it yet", "not be compared", "Pass other inputs")
