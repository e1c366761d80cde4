"""Time the live page on a long run, beside Plotly drawing the same series whole, and its list.

    python -m benchmarks.page --steps 100000
    python -m benchmarks.page --only list --runs 5000

Both are timed in headless Chromium against a sidecar on loopback, from the start of navigation to
the frame after the four headline charts are drawn. "Values" ends at the frame that shows the
verdict and their latest values. "Plotly alone" is fetching and starting it on an empty page.

The list is timed to the frame that shows its first page, with verdicts and latest values.
"""

import argparse
import random
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from benchmarks.logs import usage
from tests.support.browser import chromium
from tests.support.sidecar import Sidecar

METRICS = ("rejection_fraction", "k3", "approxkl", "clipfrac")
BATCH = 2000
VIEWPORT = {"width": 1400, "height": 900}

FRAME = "await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));"
DRAWN = f"while (document.querySelectorAll('.lead .drawn').length < 4) {{ {FRAME} }} {FRAME}"
LOAD = f"async () => {{ {DRAWN} return performance.now(); }}"
VALUES = """async () => {
    const all = (selector) => [...document.querySelectorAll(selector)];
    const judged = () => all(".verdict strong").some((word) => word.textContent !== "Checking");
    do await new Promise(requestAnimationFrame);
    while (all(".lead .readout b").length < 4 || !judged());
    return performance.now();
}"""
VISIT = f"() => Promise.all([({VALUES})(), ({LOAD})()])"
PLOTLY = """async () => {
    const [start, script] = [performance.now(), document.createElement("script")];
    script.src = "static/plotly.min.js";
    await new Promise((resolve) => (document.head.appendChild(script).onload = resolve));
    return performance.now() - start;
}"""
CLICK = f"""async () => {{
    const start = performance.now();
    document.querySelector("a.name").click();
    {DRAWN}
    return performance.now() - start;
}}"""
SHOWS = f"""async (step) => {{
    const shown = (where) => where.textContent.endsWith(step.toLocaleString("en-US"));
    while (![...document.querySelectorAll(".lead .where")].every(shown)) {{ {FRAME} }}
}}"""
WHOLE = f"""async (metrics) => {{
    await Promise.all(metrics.map(async (metric) => {{
        const {{series}} = await (await fetch(`v1/series?run=long&metric=${{metric}}`)).json();
        const [x, y] = ["step", "mean"].map((field) => series[0].points.map((p) => p[field]));
        const chart = document.body.appendChild(document.createElement("div"));
        await Plotly.newPlot(chart, [{{x, y}}], {{width: 670, height: 180}});
    }}));
    {FRAME}
    return performance.now();
}}"""
LISTED = f"""async () => {{
    while (!document.querySelector("li.run .trend b")) await new Promise(requestAnimationFrame);
    {FRAME}
    return performance.now();
}}"""
LIST_VIEWS = {
    "list, first visit": "",
    "list, by reward": "sort=-reward&column=reward&column=config.seed",
    "list, searched": "search=qwen+seed%3D2+reward%3E0.5",
}
IDLE_SECONDS = 20


def fill(sidecar, steps):
    rng = random.Random(0)
    for first in range(0, steps, BATCH):
        records = [
            {
                "step": step,
                "last": True,
                "stats": {m: {"mean": rng.gauss(0.01, 0.001), "count": 4096} for m in METRICS},
            }
            for step in range(first, min(first + BATCH, steps))
        ]
        sidecar.push("long", *records)
    wait_for_the_rules(sidecar)


def wait_for_the_rules(sidecar):
    while True:  # They are still reading a backlog while the list of alerts is slow to come.
        start = time.monotonic()
        sidecar.get("/v1/alerts")
        if time.monotonic() - start < 0.5:
            return


def measure(browser, url, repeats):
    times = defaultdict(list)
    for _ in range(repeats):
        page = browser.new_page(viewport=VIEWPORT)
        for name in ("first visit", "later visit"):
            page.goto("about:blank")
            page.goto(f"{url}/?run=long", wait_until="commit")
            values, charts = page.evaluate(VISIT)
            times[f"{name}, values"].append(values)
            times[name].append(charts)
        page.get_by_role("link", name="rlvitals").click()
        page.locator(".spark").nth(3).wait_for()
        times["from the list"].append(page.evaluate(CLICK))
        page.goto(f"{url}/healthz")
        page.add_script_tag(url="static/plotly.min.js")
        times["every point"].append(page.evaluate(WHOLE, METRICS))
        page.close()
        page = browser.new_page()
        page.goto(f"{url}/healthz")
        times["Plotly alone, cold"].append(page.evaluate(PLOTLY))
        page.close()
    return times


def push_delays(browser, sidecar, steps):
    """From sending a step until the four charts show it."""
    page = browser.new_page(viewport=VIEWPORT)
    page.goto(f"{sidecar.url}/?run=long")
    page.evaluate(LOAD)
    for step in steps:
        time.sleep(1)
        start = time.monotonic()
        sidecar.step("long", step, {name: {"mean": 0.01, "count": 4096} for name in METRICS})
        page.evaluate(SHOWS, step)
        yield 1000 * (time.monotonic() - start)


def fill_list(sidecar, runs):
    """Finished runs of two steps, each with 30 metrics, 100 settings and a tag."""

    def push(number):
        rng = random.Random(number)
        stats = {m: {"mean": 0.001 * rng.random(), "count": 4096} for m in METRICS}
        stats |= {"reward": rng.random()} | {f"other/metric_{i}": rng.random() for i in range(25)}
        config = {"model": "Qwen/Qwen2.5-7B", "seed": number % 10, "lr": rng.random() * 1e-5}
        config |= {f"section_{i % 7}.setting_{i}": i for i in range(97)}
        records = [{"step": step, "last": True, "stats": stats} for step in range(2)]
        tags = [f"sweep-{number // 100}"]
        sidecar.push(f"grpo-{number}", *records, config=config, tags=tags, closed=True)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(push, range(runs)))
    wait_for_the_rules(sidecar)


def measure_list(browser, url, repeats):
    times = defaultdict(list)
    for _ in range(repeats):
        for name, query in LIST_VIEWS.items():
            page = browser.new_page(viewport=VIEWPORT)  # With an empty cache.
            page.goto(f"{url}/?{query}", wait_until="commit")
            times[name].append(page.evaluate(LISTED))
            page.close()
    return times


def idle_share(browser, sidecar):
    """The share of a core that the sidecar uses while the list is open and nothing is pushed."""
    page = browser.new_page(viewport=VIEWPORT)
    page.goto(sidecar.url)
    page.wait_for_timeout(3000)
    before = usage(sidecar.process.pid)[0]
    page.wait_for_timeout(1000 * IDLE_SECONDS)
    return (usage(sidecar.process.pid)[0] - before) / IDLE_SECONDS


@contextmanager
def running_sidecar():
    with tempfile.TemporaryDirectory() as folder:
        sidecar = Sidecar(Path(folder)).start()
        try:
            yield sidecar
        finally:
            sidecar.stop()


def report_list(options):
    with running_sidecar() as sidecar, chromium() as browser:
        fill_list(sidecar, options.runs)
        times = measure_list(browser, sidecar.url, options.repeats)
        share = idle_share(browser, sidecar)
        size = len(sidecar.request("GET", "/v1/runs?sort=health&limit=50&brief=true").data)
    for name, each in times.items():
        print(f"{name:20} {median(each):6.0f} ms ({min(each):.0f}-{max(each):.0f})")
    print(f"{'list, idle':20} {100 * share:6.1f} % of a core, and {size / 1000:.0f} kB a page")


def report_run(options):
    with running_sidecar() as sidecar:
        fill(sidecar, options.steps)
        with chromium() as browser:
            times = measure(browser, sidecar.url, options.repeats)
            new_steps = range(options.steps, options.steps + options.repeats)
            delays = list(push_delays(browser, sidecar, new_steps))
    peer = median(times["every point"])
    for name, each in times.items():
        spread = f"{min(each):.0f}-{max(each):.0f}"
        draws = name in ("first visit", "later visit", "from the list")
        ratio = f", {peer / median(each):.1f}x" if draws else ""
        print(f"{name:20} {median(each):6.0f} ms ({spread}){ratio}")
    print(f"{'a new step':20} {median(delays):6.0f} ms ({min(delays):.0f}-{max(delays):.0f})")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--runs", type=int, default=5000)
    parser.add_argument("--only", choices=["run", "list"])
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    if options.only != "list":
        report_run(options)
    if options.only != "run":
        report_list(options)


if __name__ == "__main__":
    main()
