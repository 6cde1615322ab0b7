"""A site's pages: marimo's exports, pointed at the site's own assets, and an index of them."""

import html
import re
import string
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import quote, unquote

from flowlib.export import assets
from flowlib.export.gallery import Card

MARK = '<meta name="generator" content="flowlib export" />'

_HERE = Path(__file__).parent
_CDN = r"https://cdn\.jsdelivr\.net/npm/@marimo-team/frontend@[^/]+/dist"
_LINK = re.compile(r'(?<=href=\\")\?file=([\w%.-]+)')  # outputs are HTML within JSON


def notebook(page: str, links: Mapping[str, str]) -> str:
    """marimo's export, with nothing left to fetch from its CDN.

    `links` gives the page of each notebook file, for links written as `?file=neutra.py`. A link
    to any other notebook goes to the index.
    """
    entry = re.search(rf'<script [^<>]*src="{_CDN}/assets/([^"]+)"[^<>]*></script>', page)
    if entry is None:
        raise ValueError("This marimo writes pages in an unknown form. Install marimo 0.26.")
    styles = re.findall(rf'<link rel="stylesheet"[^<>]*href="{_CDN}/assets/([^"]+)"', page)
    folder = assets.folder_name()
    start = (
        f'{MARK}<link rel="icon" href="{folder}/favicon.ico" />'
        f'<script data-folder="{folder}" data-entry="{entry[1]}" '
        f'data-styles="{" ".join(styles)} flowlib.css">'
        f"{(_HERE / 'start.js').read_text(encoding='utf-8')}</script>"
    )
    page = re.sub(rf'\s*<link [^<>]*href="{_CDN}/[^<>]*>', "", page.replace(entry[0], start))
    return _LINK.sub(lambda link: quote(links.get(unquote(link[1]), "index.html")), page)


def index(cards: Mapping[str, Card]) -> str:
    """A list of the pages, in the order given."""
    items = [
        f'      <li><a href="{quote(name)}"><b>{html.escape(card.title)}</b>'
        f"<span>{html.escape(card.description)}</span></a></li>"
        for name, card in cards.items()
    ]
    template = string.Template((_HERE / "index.html").read_text(encoding="utf-8"))
    return template.substitute(mark=MARK, items="\n".join(items))
