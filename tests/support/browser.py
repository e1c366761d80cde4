"""Chromium, driven by Playwright."""

from contextlib import contextmanager
from urllib.parse import parse_qs, urlencode, urlsplit

from playwright.sync_api import expect, sync_playwright

from tests.support.needs import PATIENCE, eventually, program

expect.set_options(timeout=1000 * PATIENCE)


@contextmanager
def chromium():
    path = program("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=["--disable-gpu"])
        yield browser
        browser.close()


class Tab:
    """The live page in a browser, with its errors and the addresses that it asked for."""

    def __init__(self, page):
        self.page, self.errors, self.requests = page, [], []
        self.expected = []  # Parts of the errors that a test causes on purpose.
        page.set_default_timeout(1000 * PATIENCE)
        page.on("pageerror", lambda error: self.errors.append(error.stack))
        page.on("console", self._hear)
        page.on("request", lambda request: self.requests.append(request.url))

    def _hear(self, line):
        if line.type == "error":
            self.errors.append(f"{line.text} at {line.location['url']}")

    def open(self, sidecar, **view):
        self.page.goto(f"{sidecar.url}/?{urlencode(view, doseq=True)}")
        return self.page

    @property
    def address(self):
        return parse_qs(urlsplit(self.page.evaluate("location.href")).query)

    def card(self, title):
        heading = self.page.get_by_role("heading", name=title, exact=True)
        card = self.page.locator("article").filter(has=heading)
        card.scroll_into_view_if_needed()
        return card

    def plot(self, title, expression):
        """Something of a chart's `data` or `layout`, once it is drawn."""
        drawn = ".drawn .js-plotly-plot"
        # It loads only while in view, and an alert that arrives can push it out again.
        eventually(lambda: self.card(title).locator(drawn).count())
        plot = self.card(title).locator(drawn)
        return plot.evaluate(f"({{data, layout}}) => {expression}")

    def traces(self, title, name="mean", axis="y"):
        return self.plot(title, f"data.filter(t => t.name == '{name}').map(t => t.{axis})")

    def wait_for_lines(self, title, *lines):
        eventually(lambda: self.traces(title) == list(lines))
