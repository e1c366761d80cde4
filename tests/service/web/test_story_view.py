"""The Incident tab."""

from playwright.sync_api import expect

from tests.support import incident
from tests.support.browser import Tab


def pasted(page):
    page.evaluate("document.body.append(document.createElement('textarea'))")
    box = page.locator("textarea")
    box.press("ControlOrMeta+V")
    text = box.input_value()
    box.evaluate("box => box.remove()")
    return text


def test_an_alert_leads_to_its_story_which_follows_a_relaunch(tab, sidecar, run):
    lead = incident.collapse(sidecar, run)[0]
    page = tab.open(sidecar, run=run)
    page.locator(".alert").get_by_role("link", name="Incident").nth(1).click()
    expect(page.locator(".tabs [aria-current]")).to_have_text("Incident")
    events = page.locator(".narrative li")
    expect(events.first).to_contain_text("lr from 1e-06 to 0.0001")
    expect(events.nth(1)).to_contain_text("approxkl")
    for title in ("approxkl", "reward", "entropy"):
        assert tab.plot(title, "layout.xaxis.range") == [19.5, 89.5]

    incident.cure(sidecar, run)
    expect(events.last).to_contain_text("note from (not set) to <b>@team</b>")
    expect(tab.card("reward")).to_contain_text("earlier launch")
    assert tab.traces("reward")[0][-1] < 0.11
    page.get_by_role("button", name="Copy as Markdown").click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    assert pasted(page) == sidecar.get(f"/v1/alerts/{lead['id']}/story")["markdown"]


def test_a_tap_copies_on_plain_http_where_there_is_no_clipboard_api(sidecar, run, browser):
    lead = incident.collapse(sidecar, run)[0]
    phone = browser.new_context(viewport={"width": 390, "height": 800}, has_touch=True)
    phone.add_init_script("delete Navigator.prototype.clipboard")
    tab = Tab(phone.new_page())
    page = tab.open(sidecar, run=run)
    page.locator(".tabs").get_by_role("link", name="Incident").tap()
    page.get_by_role("button", name="Copy as Markdown").tap()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    assert pasted(page) == sidecar.get(f"/v1/alerts/{lead['id']}/story")["markdown"]
    page.get_by_role("button", name="Copy the checkpoint's path").tap()
    assert pasted(page) == incident.CHECKPOINT
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    phone.close()
    assert tab.errors == []
