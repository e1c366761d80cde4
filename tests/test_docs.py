"""The manual says what the code does."""

import re

import pytest

from docs import generate_metrics
from rlvitals.diagnosis import CAUSES
from rlvitals_service.alerts.rules import BUILT_IN
from rlvitals_service.settings import Settings
from tests.support.needs import ROOT

MANUAL = sorted([*ROOT.glob("docs/*.md"), ROOT / "benchmarks/README.md"])
PAGES = [*sorted(ROOT.glob("*.md")), *MANUAL]


def prose(page):
    """A page without its code blocks, where `#` starts a comment and not a heading."""
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page):
    """The anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor of each link that stays inside the repository."""
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def test_the_metric_reference_is_current():
    assert generate_metrics.PATH.read_text(encoding="utf-8") == generate_metrics.render()


def test_every_setting_is_documented():
    text = (ROOT / "docs/settings.md").read_text()
    assert [name for name in Settings.model_fields if f"`{name}`" not in text] == []


def test_every_cause_has_a_row_in_the_manual():
    text = (ROOT / "docs/diagnosis.md").read_text(encoding="utf-8")
    assert tuple(re.findall(r"^\| `(\w+)` \|", text, re.MULTILINE)) == CAUSES


def test_every_built_in_rule_has_a_runbook_entry_with_an_example():
    entry = r"^### `(\w+)`\n\n> [^#]+\*\*What it means\.\*\*[^#]+\*\*What to do\.\*\*"
    text = re.sub(r"\]\([^)]+\)", "]", prose(ROOT / "docs/runbook.md"))
    assert sorted(re.findall(entry, text, re.MULTILINE)) == sorted(BUILT_IN)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_a_file_and_a_heading_that_exist(page):
    broken = [
        f"{path.name}#{anchor}"
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert broken == []


def test_the_readme_lists_every_page():
    assert set(MANUAL) - {path for path, _ in links(ROOT / "README.md")} == set()
