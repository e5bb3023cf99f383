"""Every link between the pages, and every page that the code names, leads somewhere."""

import re
from pathlib import Path

import pytest

PROJECT = Path(__file__).resolve().parents[2]
PAGES = sorted([*PROJECT.glob("*.md"), *PROJECT.glob("docs/*.md")])
SOURCE_DIRECTORIES = (
    "benchmarks",
    "clients/whyserve",
    "deploy",
    "explainers",
    "proto",
    "scripts",
    "server",
    "tests",
)


def read_prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)


def list_anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def list_links(page):
    return re.findall(r"\]\((?!\w+:)([^)\s]+)\)", read_prose(page))


def is_valid_link(link, page):
    """An anchor that two headings share does not count, as it may lead to the wrong one."""
    name, _, anchor = link.partition("#")
    path = page.parent / name if name else page
    return path.exists() and (not anchor or list_anchors(path).count(anchor) == 1)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    assert [link for link in list_links(page) if not is_valid_link(link, page)] == []


def test_the_readme_leads_to_every_page():
    linked = {PROJECT / link.partition("#")[0] for link in list_links(PROJECT / "README.md")}
    assert set(PROJECT.glob("docs/*.md")) - linked == set()


def test_pages_that_the_code_names_exist():
    named = {
        (str(path.relative_to(PROJECT)), link)
        for directory in SOURCE_DIRECTORIES
        for path in (PROJECT / directory).rglob("*")
        if path.suffix in {".py", ".proto", ".yaml", ".html"}
        for link in re.findall(r"\bdocs/[\w-]+\.md(?:#[\w-]+)?", path.read_text(encoding="utf-8"))
    }
    assert named
    assert [(path, link) for path, link in named if not is_valid_link(link, PROJECT / "README.md")] == []
