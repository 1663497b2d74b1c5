"""The console in headless Chromium, against a server process."""

import base64
import json
import subprocess
from pathlib import Path

import pytest

from layerserve.examples import DIGITS_FILES, DIGITS_MODEL
from tests.fixtures import get_fixture_case
from tests.server import build_linear_model
from tests.serving.calls import write_files

pytestmark = pytest.mark.external

KERAS_EXPECTED = json.loads((Path(__file__).parents[1] / "cli/digits_expected.json").read_text())
MARKUP = "<img src=x onerror=alert(1)>'$(id)"

DROP_FILES_SCRIPT = """files => {
    const dataTransfer = new DataTransfer();
    for (const [name, content] of Object.entries(files))
        dataTransfer.items.add(new File([Uint8Array.from(atob(content), char => char.charCodeAt(0))], name));
    document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true, cancelable: true}));
}"""


def expect(subject):
    """Call Playwright's `expect`. The import is lazy, because only the external tests have Playwright installed."""
    from playwright import sync_api

    return sync_api.expect(subject)


def locate_statistic(page, name):
    return page.locator(f".stats div:has(dt:text-is('{name}')) dd")


def upload_by_drop(page, name, files):
    page.evaluate(
        DROP_FILES_SCRIPT, {file_name: base64.b64encode(content).decode() for file_name, content in files.items()}
    )
    expect(page.get_by_label("Name", exact=True)).to_be_focused()
    page.keyboard.type(name)
    page.keyboard.press("Enter")


def test_predict_tab_image_shows_ranking_and_working_curl_command(page, server, screenshot):
    page.goto(f"{server.url}/#digits/Predict")
    page.get_by_label("Drop an image").set_input_files(DIGITS_FILES / "seven.png")
    expect(page.locator(".ranking .name").first).to_have_text("seven")
    expect(page.locator(".ranking .number").first).to_have_text(f"{KERAS_EXPECTED['seven'][7]:.4g}")
    page.get_by_role("button", name="Copy as curl").click()
    expect(page.get_by_text("Copied")).to_be_visible()
    screenshot("predict")
    command = page.evaluate("navigator.clipboard.readText()")
    response_body = subprocess.run(["bash", "-c", command], cwd=DIGITS_FILES, capture_output=True, check=True).stdout
    assert json.loads(response_body)["predictions"] == [pytest.approx(KERAS_EXPECTED["seven"], abs=1e-5)]


def test_console_load_label_rollback_delete_and_predict_update_page(page, server, screenshot):
    page.goto(server.url)
    for version, scale in ((1, 2), (2, 3)):
        upload_by_drop(page, "console-linear", build_linear_model(scale))
        expect(page.get_by_role("heading", name="console-linear")).to_be_visible()
        expect(page.get_by_label("Version", exact=True)).to_have_value(str(version))
    page.get_by_label("Label", exact=True).fill("stable")
    page.get_by_role("button", name="Set label").click()
    expect(page.get_by_role("button", name="Remove the label stable")).to_be_visible()
    page.get_by_role("button", name="Make default").click()
    expect(page.get_by_label("Version", exact=True)).to_have_value("1")
    details = server.client.get("/v1/models/console-linear/versions").json()
    assert (details["default"], details["labels"]) == (1, {"stable": 2})

    for _ in range(30):
        server.client.post("/v1/models/console-linear:predict", json={"instances": [[1, 2, 3, 4]]})
    server.client.post("/v1/models/console-linear:predict", json={"instances": [[1]]})
    expect(locate_statistic(page, "Requests")).to_have_text("31")
    expect(locate_statistic(page, "Failed")).to_have_text("1")
    screenshot("overview")

    page.get_by_role("button", name="Remove the label stable").click()
    expect(page.get_by_role("button", name="Remove the label stable")).to_have_count(0)
    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Delete").first.click()
    expect(page.get_by_role("button", name="Delete")).to_have_count(1)

    page.get_by_role("tab", name="Predict").click()
    page.get_by_label("[1]").fill("21")
    page.keyboard.press("Enter")
    expect(page.get_by_text('{"predictions":[[0,42,0,0]]}')).to_be_visible()
    page.get_by_label("[1]").fill("null")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("expected a number")


def test_console_version_zero_is_selectable(page, start_server, tmp_path):
    for version, scale in ((0, 2), (1, 3)):
        write_files(tmp_path / "linear" / str(version), build_linear_model(scale))
    server = start_server(f"linear={tmp_path / 'linear'}")
    page.goto(f"{server.url}/#linear/Layers/0")
    expect(page.get_by_label("Version", exact=True)).to_have_value("0")
    page.get_by_role("tab", name="Predict").click()
    page.get_by_label("[1]").fill("21")
    page.keyboard.press("Enter")
    expect(page.get_by_text('{"predictions":[[0,42,0,0]]}')).to_be_visible()


def test_upload_invalid_model_shows_error(page, server):
    page.goto(server.url)
    upload_by_drop(page, "console-invalid", {"model.json": build_linear_model(1)["model.json"]})
    expect(page.get_by_role("alert")).to_contain_text("weights.bin")


def test_layers_tab_functional_model_draws_graph_in_both_themes(page, server, screenshot):
    server.upload_model("console-graph", get_fixture_case("keras3-two-inputs").path).raise_for_status()
    layers = server.client.get("/v1/models/console-graph/summary").json()["layers"]
    page.goto(f"{server.url}/#console-graph/Layers")
    expect(page.locator(".diagram rect")).to_have_count(len(layers))
    expect(page.locator(".diagram path[marker-end]")).to_have_count(sum(len(set(layer["inputs"])) for layer in layers))
    page.get_by_text("As text").click()
    expect(page.locator("pre")).to_contain_text("Connected to")
    page.get_by_text("As text").click()
    screenshot("layers")

    expect(page.locator("body")).to_have_css("background-color", "rgb(246, 247, 250)")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(15, 17, 23)")
    screenshot("layers-dark")
    page.get_by_label("Theme").select_option("light")
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", "rgb(246, 247, 250)")


def test_evaluate_tab_csv_file_shows_confusion_matrix(page, server, screenshot):
    page.goto(f"{server.url}/#digits/Evaluate")
    page.get_by_label("Drop or choose a labeled dataset").set_input_files(DIGITS_FILES / "samples.csv")
    page.get_by_role("button", name="Evaluate", exact=True).click()
    expect(locate_statistic(page, "loss")).to_have_text(f"{KERAS_EXPECTED['results']['loss']:.4g}")
    correct_count = sum(map(int, page.locator(".matrix td.correct").all_inner_texts()))
    assert correct_count == round(100 * KERAS_EXPECTED["results"]["accuracy"])
    screenshot("evaluate")


def test_fit_tab_csv_file_plots_history_and_stages_version(page, server, screenshot):
    server.upload_model("console-fit", DIGITS_MODEL).raise_for_status()
    page.emulate_media(color_scheme="dark")
    page.goto(f"{server.url}/#console-fit/Fit")
    page.get_by_label("Drop or choose a labeled dataset").set_input_files(DIGITS_FILES / "samples.csv")
    page.get_by_role("button", name="Fit", exact=True).click()
    expect(page.get_by_text("The result is version 2 of console-fit.")).to_be_visible()
    curves = [line.get_attribute("points").split() for line in page.locator(".chart polyline").all()]
    assert list(map(len, curves)) == [10] * 4
    screenshot("fit-dark")
    assert server.client.get("/v1/models/console-fit/versions").json()["default"] == 1
    page.get_by_role("button", name="Make it the default").click()
    expect(page.get_by_label("Version", exact=True)).to_have_value("2")


def test_console_markup_in_names_renders_as_text(page, server):
    files = build_linear_model(0.1)
    files["model.json"] = files["model.json"].replace(b'"dense', f'"{MARKUP}'.encode())
    server.upload_model("console-markup", files | {"labels.txt": f"{MARKUP}\nb\nc\nd".encode()}).raise_for_status()
    page.goto(f"{server.url}/#console-markup")
    for tab in ("Overview", "Layers", "Predict"):
        page.get_by_role("tab", name=tab).click()
        expect(page.get_by_role("tabpanel", name=tab)).to_contain_text(MARKUP)
        expect(page.locator("main img")).to_have_count(0)
    page.get_by_role("button", name="Predict", exact=True).click()
    expect(page.locator(".ranking .name").first).to_have_text(MARKUP)
    page.goto(f"{server.url}/#{MARKUP}")
    expect(page.get_by_role("alert")).to_be_visible()
    expect(page.locator("main img")).to_have_count(0)


def test_console_keyboard_only_with_api_key_reaches_prediction(page, start_server, screenshot):
    server = start_server("--api-key", "manage-with-this-key", "--inference-key", "predict-with-this-key")
    page.set_viewport_size({"width": 420, "height": 800})
    page.goto(server.url)
    for key in ("invalid-key", "manage-with-this-key"):
        expect(page.get_by_label("API key")).to_be_focused()
        expect(page.get_by_label("API key")).to_be_empty()
        screenshot("key")
        page.keyboard.type(key)
        page.keyboard.press("Enter")

    def focus_with_tab_key(control):
        expect(control).to_be_visible()
        for _ in range(30):
            page.keyboard.press("Tab")
            if control.evaluate("control => control === document.activeElement"):
                return
        raise AssertionError("the control is not reachable within 30 presses of Tab")

    focus_with_tab_key(page.get_by_role("tab", name="Overview"))
    page.keyboard.press("ArrowRight")
    page.keyboard.press("ArrowRight")
    expect(page.get_by_role("tabpanel", name="Predict")).to_be_visible()
    expect(page.get_by_role("tab", name="Predict")).to_be_focused()
    focus_with_tab_key(page.get_by_role("button", name="Predict", exact=True))
    page.keyboard.press("Enter")
    expect(page.locator(".ranking .name")).to_have_count(5)
    assert "manage-with-this-key" not in page.content()
    assert page.evaluate("document.documentElement.scrollWidth") == 420
    screenshot("narrow")
