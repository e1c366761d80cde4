"""The manual says what the code does."""

import re

import pytest

from docs import generate_metrics
from rlvitals_service.settings import Settings
from tests.support.needs import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def test_the_metric_reference_is_current():
    assert generate_metrics.PATH.read_text(encoding="utf-8") == generate_metrics.render()


def test_every_setting_is_documented():
    text = (ROOT / "docs/settings.md").read_text()
    assert [name for name in Settings.model_fields if f"`{name}`" not in text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
