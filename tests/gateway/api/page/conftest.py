import pytest
from playwright.sync_api import expect, sync_playwright

from tests.gateway.api.page.visitor import Visitor
from tests.support.tiers.cluster import PATIENCE_S
from tests.support.tools import program

BROWSERS = ("chromium", "chromium-browser", "google-chrome")
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]


# Playwright keeps an event loop running in this thread, which would break asyncio in later tests.
@pytest.fixture(scope="module")
def browser():
    path = program(*BROWSERS)
    expect.set_options(timeout=1000 * PATIENCE_S)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture(scope="module")
def context(browser):
    context = browser.new_context(reduced_motion="reduce", viewport={"width": 900, "height": 700})
    context.grant_permissions(["clipboard-read", "clipboard-write"])
    context.set_default_timeout(1000 * PATIENCE_S)
    return context


@pytest.fixture
def visitor(context):
    """A fresh tab. The test fails if a script of the page throws."""
    with context.new_page() as page:
        visitor = Visitor(page)
        yield visitor
        assert visitor.page_errors == []
