"""Acting on alerts: once for each intent, only where allowed, and with errors in view."""

import os

from playwright.sync_api import expect

from tests.support.needs import PATIENCE

NAN = {"sum": "NaN", "count": 1}


def test_five_alerts_are_acknowledged_and_muted_by_double_clicks(tab, sidecar, run):
    for role in ("trainer", "a", "b", "c", "d"):
        sidecar.step(run, 0, {"x": NAN}, role=role)
    assert len(sidecar.alerts(run=run)) == 5
    page = tab.open(sidecar, run=run)
    shown = page.locator(".alert")
    expect(shown).to_have_count(3)

    def double_click(button, is_done):
        """The page has changed under the pointer by the time of the second click."""
        button.click()
        is_done()
        page.mouse.down(click_count=2)
        page.mouse.up(click_count=2)

    for alert in shown.all():
        double_click(
            alert.get_by_role("button", name="Acknowledge"),
            alert.get_by_role("button", name="Undo ack").wait_for,
        )
    expect(shown).to_have_count(5)
    mute = shown.first.get_by_role("button", name="Mute 24 h")
    unmute = shown.first.get_by_role("button", name="Unmute")
    double_click(mute, unmute.wait_for)

    page.route("**/mute?*", lambda route: route.fulfill(status=503, json={"error": "<b>Full.</b>"}))
    tab.expected.append("status of 503")
    page.set_viewport_size({"width": 390, "height": 500})
    shown.last.get_by_role("button", name="Unmute").click()
    failure = shown.last.get_by_role("alert")
    expect(failure).to_have_text("“Unmute” failed. <b>Full.</b>")
    expect(failure).to_be_in_viewport()

    actions = [url.partition("?")[0].split("/")[-1] for url in tab.requests if "/alerts/" in url]
    assert actions == ["acknowledge"] * 3 + ["mute"] * 2
    assert tab.address == {"run": [run]}


def test_a_read_token_is_offered_no_action_and_a_wrong_one_is_not_accepted(new_sidecar, browser):
    tokens = {"RLVITALS_READ_TOKEN": "read-secret", "RLVITALS_ADMIN_TOKEN": "admin-secret"}
    sidecar = new_sidecar(env=os.environ | tokens).start()
    admin = {"Authorization": "Bearer admin-secret"}
    push = {"run": "r", "records": [{"step": 0, "last": True, "stats": {"x": NAN}}]}
    sidecar.request("POST", "/v1/push", json=push, headers=admin)

    def visit(token, path):
        login = {"username": "me", "password": token}
        page = browser.new_page(http_credentials=login, has_touch=True)
        page.set_default_timeout(1000 * PATIENCE)
        page.goto(sidecar.url + path)
        return page

    with visit("wrong", "/") as page:
        expect(page.get_by_role("heading")).to_have_text("The token was not accepted")
    refusal = sidecar.request("GET", "/v1/runs", headers={"Authorization": "Bearer wrong"})
    assert "not accepted" in refusal.json()["error"]

    with visit("read-secret", "/?run=r") as page:
        expect(page.locator("#access")).to_have_text("Read only")
        expect(page.locator(".alert").get_by_role("link", name="Evidence")).to_be_visible()
        expect(page.locator(".alert button")).to_have_count(0)
        page.get_by_role("link", name="Read only").tap()
        expect(page.locator("body")).to_contain_text("admin token as the password")
        expect(page.get_by_role("link", name="go back")).to_have_attribute("href", "./?run=r")

    with visit("admin-secret", "/sign-in?run=r") as page:
        expect(page.locator("#access")).to_have_text("Admin")
        page.get_by_role("button", name="Acknowledge").tap()
        expect(page.locator(".alert")).to_contain_text("acknowledged")
