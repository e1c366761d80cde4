"""Time scrolling through a long response on the live page, beside an element for every token.

    python -m benchmarks.page_scroll --tokens 32000

Both scroll from top to bottom in headless Chromium, by the same distance in each frame. The peer
is a copy of the page's box, with every token's element made and laid out at once.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from rlvitals.rollouts import Response
from rlvitals.rollouts.packing import ROUTE
from tests.support.browser import Tab, chromium
from tests.support.responses import upload_body
from tests.support.sidecar import Sidecar

VIEWPORT = {"width": 1400, "height": 900}
PIXELS_PER_FRAME = 50

# Starting Plotly stops the page for a moment, and only a finding with a plot starts it.
DIAGNOSIS_IS_DRAWN = """() => document.querySelector(".finding")
    && !document.querySelector(".finding figure:not([hidden]) .plot:not(.js-plotly-plot)")"""
SCROLL = f"""async () => {{
    const [box, gaps] = [document.querySelector(".tokens"), []];
    box.scrollIntoView();
    let last = await new Promise(requestAnimationFrame);
    while (box.scrollTop + box.clientHeight < box.scrollHeight - 1) {{
        box.scrollTop += {PIXELS_PER_FRAME};
        const now = await new Promise(requestAnimationFrame);
        gaps.push(now - last);
        last = now;
    }}
    return gaps;
}}"""
ALL_AT_ONCE = """() => {
    const old = document.querySelector(".tokens");
    const box = old.cloneNode();
    box.append(...[...old.querySelectorAll("span")].map((span) => span.cloneNode(true)));
    old.replaceWith(box);
}"""


def long_response(tokens):
    rng = np.random.default_rng(0)
    words = [" the", " answer", " is", " 42", ",", " so", " we", " check", "ing", " it", "."]
    pieces = [str(word) for word in rng.choice(words, tokens)]
    pieces[79::80] = ["\n"] * (tokens // 80)
    logp = -rng.exponential(size=tokens).astype(np.float32)
    sampled = logp * rng.lognormal(0, 0.3, tokens).astype(np.float32)
    return Response(logp=logp, rollout_logp=sampled, mask=np.ones(tokens, bool), pieces=pieces)


def report(name, gaps):
    median, high = np.percentile(gaps, [50, 99])
    print(
        f"{name:22} {1000 / np.mean(gaps):3.0f} frames/s over {len(gaps)} frames: "
        f"median {median:.0f} ms, 99th percentile {high:.0f} ms, longest {max(gaps):.0f} ms"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=32_000)
    options = parser.parse_args()
    upload = upload_body("long", 0, [long_response(options.tokens)])
    with tempfile.TemporaryDirectory() as folder:
        sidecar = Sidecar(Path(folder)).start()
        try:
            sidecar.request("POST", ROUTE, body=upload)
            with chromium() as browser:
                page = Tab(browser.new_page(viewport=VIEWPORT)).open(
                    sidecar, run="long", rollouts=1
                )
                page.wait_for_function(DIAGNOSIS_IS_DRAWN)
                page.locator(".tokens").wait_for()
                report("the page", page.evaluate(SCROLL))
                page.evaluate(ALL_AT_ONCE)
                report("every element at once", page.evaluate(SCROLL))
        finally:
            sidecar.stop()


if __name__ == "__main__":
    main()
