import pytest

from tests.gateway.api.page.visitor import Visitor
from tests.support.browser import chromium
from tests.support.tiers.cluster import PATIENCE_S


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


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
