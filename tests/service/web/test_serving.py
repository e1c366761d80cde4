import pytest
from playwright.sync_api import expect

from tests.support.needs import eventually
from tests.support.proxy import Proxy


@pytest.fixture
def proxy(sidecar):
    with Proxy(sidecar) as serving:
        yield serving.url


def test_it_works_behind_a_path_prefix_even_without_the_slash(proxy, tab, sidecar, run):
    """`proxy` comes first, so that it outlives the tab's last requests."""
    sidecar.step(run, 0, {"a": 1})
    tab.page.goto(f"{proxy}?run={run}", wait_until="commit")
    tab.page.wait_for_url(f"{proxy}/?run={run}")
    tab.expected.append("/proxy/static/")  # It looks ahead for files before the slash is added.
    tab.wait_for_lines("a", [1])
    sidecar.step(run, 1, {"a": 2})
    tab.wait_for_lines("a", [1, 2])
    tab.page.get_by_role("link", name="rlvitals").click()
    expect(tab.page).to_have_url(f"{proxy}/")
    tab.page.get_by_role("searchbox", name="Search runs").fill(run)  # Other tests' runs fill pages.
    expect(tab.page.get_by_role("link", name=run)).to_be_visible()


def test_it_welcomes_then_follows_a_run_through_a_restart(new_sidecar, tab):
    sidecar = new_sidecar().start()
    page = tab.open(sidecar)
    expect(page.locator("pre")).to_contain_text(f'rv.Reporter("my-run", "{sidecar.url}")')
    sidecar.step("first", 0, {"a": 1})
    page.get_by_role("link", name="first").click()
    expect(page.locator(".verdict strong")).to_have_text("Healthy")
    tab.wait_for_lines("a", [1])

    sidecar.kill()
    expect(page.locator("#connection")).to_have_text("Offline")
    expect(page.locator(".verdict strong")).to_have_text("Unknown")
    sidecar.start().step("first", 1, {"a": 2})
    tab.wait_for_lines("a", [1, 2])
    expect(page.locator(".verdict strong")).to_have_text("Healthy")
    expect(page.locator("#problem")).to_be_hidden()
    tab.expected.append("net::ERR_")


def test_a_run_that_has_not_started_shows_the_error_and_then_appears(tab, sidecar, run):
    page = tab.open(sidecar, run=run)
    expect(page.get_by_role("alert")).to_contain_text(f"there is no run named '{run}'")
    sidecar.step(run, 0, {"a": 1})
    tab.wait_for_lines("a", [1])
    tab.expected.append("status of 404")


@pytest.mark.parametrize("name", ["app.js", "plotly.min.js"])
def test_files_are_compressed_and_cached(sidecar, name):
    reply = sidecar.request("GET", f"/static/{name}", headers={"Accept-Encoding": "gzip"})
    assert (reply.status, reply.headers["content-encoding"]) == (200, "gzip")
    cached = {"If-None-Match": reply.headers["etag"]}
    assert sidecar.request("GET", f"/static/{name}", headers=cached).status == 304


def test_a_second_visit_takes_the_pages_own_files_from_the_cache(tab, sidecar):
    page = tab.open(sidecar)
    page.goto(f"{sidecar.url}/?search=again")
    sizes = page.evaluate("""() => performance.getEntriesByType("resource")
        .filter((each) => /[.](js|css)$/.test(each.name)).map((each) => each.transferSize)""")
    assert len(sizes) > 10
    assert set(sizes) == {0}


def test_the_policy_stops_a_script_that_is_not_the_pages_own(tab, sidecar):
    page = tab.open(sidecar)
    tab.expected.append("Content Security Policy")
    with page.expect_console_message(lambda line: tab.expected[0] in line.text):
        page.evaluate("""() => {
            const script = document.createElement("script");
            script.textContent = "window.ran = true";
            document.body.append(script);
        }""")
    assert page.evaluate("window.ran") is None


def test_the_verdict_and_the_values_do_not_wait_for_plotly(tab, sidecar, run):
    sidecar.step(run, 0, {"k3": 0.002})
    held = []
    tab.page.route("**/plotly.min.js", lambda route: held.append(route))
    tab.page.goto(f"{sidecar.url}/?run={run}", wait_until="commit")
    expect(tab.page.locator(".verdict strong")).to_have_text("Healthy")
    expect(tab.card("k3").locator(".readout b")).to_have_text("0.002")
    eventually(lambda: tab.page.title() and held)  # Playwright hears only during a call.
    held[0].continue_()
    tab.wait_for_lines("k3", [0.002])
    assert len(held) == 1


def test_no_module_waits_for_the_one_that_imports_it(tab, sidecar):
    tab.page.route(
        "**/app.js", lambda route: route.fulfill(body="", content_type="text/javascript")
    )
    page = tab.open(sidecar)
    eventually(lambda: page.title() and any(url.endswith("/marks.js") for url in tab.requests))
