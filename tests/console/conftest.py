import os
import shutil
from pathlib import Path

import pytest


@pytest.fixture(scope="module")  # while Playwright's event loop runs, other tests cannot start their own
def browser():
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=90_000)  # a step may have to compile kernels
    executable_path = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    assert executable_path, "install Chromium, or set CHROMIUM to its path"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable_path, args=["--disable-gpu", "--disable-quic"])
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    """A page that fails the test on a script error, a CSP violation, or a request to any host but loopback."""
    errors = []

    def record_csp_violation(message):
        if "Content Security Policy" in message.text:
            errors.append(message.text)

    def record_external_request(request):
        if "//127.0.0.1:" not in request.url:
            errors.append(request.url)

    with browser.new_context(viewport={"width": 1280, "height": 900}) as context:
        context.grant_permissions(["clipboard-read", "clipboard-write"])
        context.set_default_timeout(90_000)
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", record_csp_violation)
        page.on("request", record_external_request)
        yield page
    assert errors == []


@pytest.fixture
def screenshot(page):
    """A function that saves a screenshot for manual review, if SCREENSHOTS names a directory."""

    def save_screenshot(name):
        if output_directory := os.environ.get("SCREENSHOTS"):
            page.screenshot(path=Path(output_directory) / f"{name}.png", full_page=True)

    return save_screenshot
