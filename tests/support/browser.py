"""Fixtures that open pages in headless Chromium. `tests/conftest.py` imports them, so tests only name them."""

import shutil

import pytest

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
OFFLINE_FLAGS = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
PHONE_WIDTH, PRINT_WIDTH, DESKTOP_WIDTH = 390, 700, 1280


@pytest.fixture(scope="module")
def browser():
    """Module-scoped: Playwright's event loop and threads would disturb later tests that fork or use asyncio."""
    if CHROMIUM is None:
        pytest.skip("needs Chromium on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE_FLAGS)


@pytest.fixture
def open_page(browser):
    """Yields `open_page(path, width=1280, media="screen")`, which returns a Playwright page that is offline.

    The test fails if a page requests another file, raises an error or opens a dialog.
    """
    context, errors = browser.new_context(offline=True), []

    def navigate(path, width=DESKTOP_WIDTH, media="screen"):
        page, url = context.new_page(), path.as_uri()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("dialog", lambda dialog: errors.append(dialog.dismiss() or "text was executed as script"))
        page.on("request", lambda request: request.url == url or errors.append(request.url))
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(media=media)
        page.goto(url)
        return page

    yield navigate
    context.close()
    assert not errors


def get_page_width(page):
    """Returns the width of the content, which exceeds the viewport's if the page scrolls sideways."""
    return page.evaluate("document.documentElement.scrollWidth")
