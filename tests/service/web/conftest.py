import pytest

from tests.support.browser import Tab, chromium


@pytest.fixture(scope="module")
def browser():
    # Playwright keeps an event loop running in this thread, so it must not outlive these tests.
    with chromium() as launched:
        yield launched


@pytest.fixture
def tab(browser):
    """Every test also checks that the console has no errors and that one host served it all."""
    context = browser.new_context(viewport={"width": 1300, "height": 900})
    opened = Tab(context.new_page())
    yield opened
    origin = opened.page.evaluate("location.origin")
    context.close()
    assert [e for e in opened.errors if not any(part in e for part in opened.expected)] == []
    assert [url for url in opened.requests if not url.startswith((f"{origin}/", "data:"))] == []
