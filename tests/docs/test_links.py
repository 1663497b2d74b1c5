"""The links between Markdown pages."""

import pytest

from tests.docs.pages import DOCS_PAGES, MANUAL_PAGES, README_PATH, REPOSITORY_ROOT, find_broken_links

PAGES = [*MANUAL_PAGES, REPOSITORY_ROOT / "tests/soak/README.md"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPOSITORY_ROOT)))
def test_page_links_resolve_to_files_and_anchors(page):
    assert find_broken_links(page) == []


def test_readme_links_to_every_page():
    readme_text = README_PATH.read_text(encoding="utf-8")
    assert [page.name for page in DOCS_PAGES if f"(docs/{page.name})" not in readme_text] == []


def test_find_broken_links_reports_missing_files_and_anchors(tmp_path):
    (tmp_path / "other.md").write_text("# The `:fit` route, v1.0\n## Limits\n## Limits\n```sh\n# comment\n```\n")
    valid_links = ["other.md", "other.md#the-fit-route-v10", "other.md#limits-1", "#title", "https://example.com/#x"]
    broken_links = ["missing.md", "missing.md#title", "other.md#limits-2", "other.md#comment", "#limits"]
    page = tmp_path / "page.md"
    page.write_text("# Title\n" + " ".join(f"[text]({link})" for link in valid_links + broken_links))
    assert find_broken_links(page) == broken_links
