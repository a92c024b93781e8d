"""The relative links and anchors of the README, the changelog and the manual."""

import re
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

CHECKOUT = Path(__file__).parents[1]
PAGES = [CHECKOUT / "README.md", CHECKOUT / "CHANGELOG.md", *sorted((CHECKOUT / "docs").rglob("*.md"))]


def parse_page(path):
    return MarkdownIt().enable("table").parse(path.read_text(encoding="utf-8"))


def list_anchors(path):
    """Returns the anchors that GitHub generates for the headings. A repeated one gets the suffix -1, -2 and so on."""
    slugs = [
        re.sub(r"[^\w -]", "", "".join(child.content for child in inline.children)).lower().replace(" ", "-")
        for token, inline in pairwise(parse_page(path))
        if token.type == "heading_open"
    ]
    return [f"{slug}-{count}" if (count := slugs[:index].count(slug)) else slug for index, slug in enumerate(slugs)]


def find_broken_links(path):
    inline_tokens = (child for token in parse_page(path) for child in token.children or ())
    links = (token.attrs[name] for token in inline_tokens for name in ("href", "src") if name in token.attrs)
    broken_links = []
    for link in links:
        url = urlsplit(unquote(link))
        if url.scheme or url.netloc:
            continue
        target = path.parent / url.path if url.path else path
        has_anchor = url.fragment and target.suffix == ".md"
        if not target.exists() or (has_anchor and url.fragment not in list_anchors(target)):
            broken_links.append(link)
    return broken_links


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_relative_links_resolve(path):
    assert find_broken_links(path) == []


def test_find_broken_links_reports_missing_files_and_anchors(tmp_path):
    (tmp_path / "other.md").write_text("# Use `fit`, v0.1\n\n## Limits\n\n## Limits\n\n```sh\n# Comment\n```\n")
    (tmp_path / "page.md").write_text(
        "# Top\n\n[a](#top) [b](other.md#use-fit-v01) [c](other.md#limits-1) [d](https://example.org) `[e](code.md)`\n"
        "[wrapped\ntext](missing.md) ![f](missing.png) [g](#limits)\n\n| Cell |\n|---|\n| [h](other.md#comment) |\n"
    )
    assert find_broken_links(tmp_path / "page.md") == ["missing.md", "missing.png", "#limits", "other.md#comment"]
