"""The built site: every page is there, and needs nothing that is not."""

from functools import cache
from urllib.parse import unquote, urlsplit

import pytest
from bs4 import BeautifulSoup
from conftest import ROOT

pytestmark = pytest.mark.site
SITE, SOURCE = ROOT / "_docs", ROOT / "nbs"
PAGES = sorted(
    SITE / file.relative_to(SOURCE).with_suffix(".html")
    for file in SOURCE.rglob("*")
    if file.suffix in (".ipynb", ".md") and ".ipynb_checkpoints" not in file.parts
)


@cache
def parsed(page):
    return BeautifulSoup(page.read_bytes(), "html.parser")


def test_the_sidebar_lists_every_page():
    links = parsed(SITE / "index.html").select("#quarto-sidebar a[href]")
    assert {(SITE / link["href"]).resolve() for link in links} >= set(PAGES)


def test_links_pictures_and_scripts_are_within_the_site():
    for page in PAGES:
        for tag in parsed(page).select("main a[href], link[href], [src]"):
            url = urlsplit(tag.get("href") or tag["src"])
            if url.scheme or url.netloc:
                assert tag.name == "a" or url.scheme == "data", (page, url)
                continue
            target = (page.parent / unquote(url.path)).resolve() if url.path else page
            assert target.is_file() and SITE in target.parents, (page, url)
            assert not url.fragment or parsed(target).find(id=unquote(url.fragment)), (page, url)


def test_all_maths_is_rendered_and_each_chapter_shows_its_code():
    for page in PAGES:
        assert not parsed(page).select("span.math"), page  # what pandoc could not convert
    for paper in ("nts_net", "p2p_net", "ws_dan", "rarl", "repmet", "repmet_detector"):
        main = parsed(SITE / "papers" / f"{paper}.html").main
        assert main.find("math") and main.find("img") and "def losses" in main.get_text()
