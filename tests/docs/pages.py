"""The Markdown pages of the manual, and parsers for their code blocks, links and heading anchors."""

import collections
import re
from pathlib import Path
from typing import NamedTuple

REPOSITORY_ROOT = Path(__file__).parents[2]
README_PATH = REPOSITORY_ROOT / "README.md"
DOCS_PAGES = sorted((REPOSITORY_ROOT / "docs").glob("*.md"))
MANUAL_PAGES = [README_PATH, *DOCS_PAGES]

CODE_BLOCK_PATTERN = re.compile(
    r"(?P<skip_marker><!-- not run -->\n+)?^```(?P<language>\w*)\n(?P<code>.*?)^```$", re.MULTILINE | re.DOTALL
)
HEADING_PATTERN = re.compile(r"^#{1,6} +(.+?) *$", re.MULTILINE)
RELATIVE_LINK_PATTERN = re.compile(r"\]\((?!\w+:)([^)\s]+)")


class CodeBlock(NamedTuple):
    location: str
    language: str
    code: str


def parse_code_blocks(page, include_skipped=False):
    """Return the sh and python blocks of `page`. Those after `<!-- not run -->` require `include_skipped`."""
    text = page.read_text(encoding="utf-8")
    blocks = []
    for match in CODE_BLOCK_PATTERN.finditer(text):
        if match["language"] in ("sh", "python") and (include_skipped or not match["skip_marker"]):
            line_number = text.count("\n", 0, match.start()) + 1
            blocks.append(CodeBlock(f"{page.name}:{line_number}", match["language"], match["code"]))
    return blocks


def parse_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`. Repeated headings end in -1, -2, ..."""
    slug_counts = collections.Counter()
    anchors = set()
    for heading in HEADING_PATTERN.findall(_read_prose(page)):
        text = re.sub(r"\]\([^)]*\)", "", heading)  # A link contributes only its text.
        slug = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
        anchors.add(f"{slug}-{slug_counts[slug]}" if slug_counts[slug] else slug)
        slug_counts[slug] += 1
    return anchors


def find_broken_links(page):
    """Return the relative links of `page` whose file, or whose anchor in a Markdown file, does not exist."""
    broken_links = []
    for link in RELATIVE_LINK_PATTERN.findall(_read_prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in parse_anchors(target)):
            broken_links.append(link)
    return broken_links


def _read_prose(page):
    return CODE_BLOCK_PATTERN.sub("", page.read_text(encoding="utf-8"))
