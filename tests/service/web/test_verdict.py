"""The page says how a run ended."""

from playwright.sync_api import expect


def test_an_exception_is_quoted_as_text(tab, sidecar, run):
    error = "KeyError: <img src=x> <b>bold</b>"
    sidecar.step(run, 0, {"a": 1}, started=1)
    sidecar.push(run, started=1, error=error)
    page = tab.open(sidecar, search=run)
    expect(page.locator(".health")).to_have_text("Critical")
    expect(page.locator(".why")).to_contain_text(error)
    page.get_by_role("link", name=run).click()
    expect(page.locator(".verdict")).to_contain_text(f"It raised {error}")
    expect(page.locator(".alert")).to_contain_text(f'after step 0: "{error}"')
