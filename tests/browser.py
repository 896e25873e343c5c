"""Fixtures for a real browser. Import both into a module whose tests are all sync."""

from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.needs import need

OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]
expect.set_options(timeout=20_000)


def launch(playwright):
    return playwright.chromium.launch(
        executable_path=need("REACTOR_TEST_CHROMIUM", "the path of Chromium"), args=OFFLINE
    )


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield launch(playwright)


@pytest.fixture
def page(browser):
    """A page that fails its test on a console error, a dialog, or a request that leaves this machine."""

    def check(request):
        if urlsplit(request.url).hostname not in (None, "127.0.0.1"):
            page.faults.append(f"asked for {request.url}")

    with browser.new_context(viewport={"width": 1440, "height": 900}) as context:
        page = context.new_page()
        page.faults = []
        page.on("console", lambda line: line.type in ("error", "warning") and page.faults.append(line.text))
        page.on("pageerror", lambda error: page.faults.append(str(error)))
        page.on("dialog", lambda dialog: (page.faults.append(f"dialog: {dialog.message}"), dialog.dismiss()))
        page.on("request", check)
        yield page
        assert page.faults == []
