"""A site's pages: marimo's exports, pointed at the site's own assets, and an index of them."""

import base64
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
_CARD = re.compile(r'<meta name="flowlib-card" title="([^"]*)" content="([^"]*)" />')
_STARTS = {
    "checkerboard": "New to flows? Start with <a href={}>the checkerboard</a>, and read in order.",
    "your_model": "If you have a model that NUTS gets wrong, go to <a href={}>your own model</a>.",
}
_LIVE = "Each notebook computes as you watch. To edit one, run <code>flowlib copy work</code>."
_EXPORTED = (
    "These pages need no network and no Python. Films play and gradient viewers drag; other "
    "controls stay as they were set."
)
# Outputs are HTML within JSON. A link is to a notebook's file, with any options and any anchor. One
# that led nowhere in an earlier export has kept its address under another name.
_LINK = re.compile(
    r'(?:href|class=\\"flowlib-absent\\" data-href)=\\"'
    r'(?P<address>\?file=(?P<file>[\w%.-]+)[^"#]*?(?P<anchor>#[^"]*?)?)\\"'
)


def notebook(page: str, card: Card) -> str:
    """marimo's export, with nothing left to fetch from its CDN."""
    entry = re.search(rf'<script [^<>]*src="{_CDN}/assets/([^"]+)"[^<>]*></script>', page)
    if entry is None:
        raise ValueError("This marimo writes pages in an unknown form. Install marimo 0.26.")
    styles = re.findall(rf'<link rel="stylesheet"[^<>]*href="{_CDN}/assets/([^"]+)"', page)
    folder = assets.folder_name()
    start = (
        f'{MARK}<link rel="icon" href="{folder}/favicon.ico" />'
        f'<meta name="flowlib-card" title="{html.escape(card.title)}" '
        f'content="{html.escape(card.description)}" />'
        f'<script data-folder="{folder}" data-entry="{entry[1]}" '
        f'data-styles="{" ".join(styles)} flowlib.css">'
        f"{(_HERE / 'start.js').read_text(encoding='utf-8')}</script>"
    )
    return re.sub(rf'\s*<link [^<>]*href="{_CDN}/[^<>]*>', "", page.replace(entry[0], start))


def linked(page: str, links: Mapping[str, str]) -> str:
    """A page whose links to notebooks, such as `?file=neutra.py#top`, lead to their pages.

    `links` gives the page of each notebook file. A link to any other becomes plain text that says
    so, until an export adds that notebook.
    """

    def resolved(link: re.Match[str]) -> str:
        if (name := links.get(unquote(link["file"]))) is None:
            return rf"class=\"flowlib-absent\" data-href=\"{link['address']}\""
        return rf"href=\"{quote(name)}{link['anchor'] or ''}\""

    return _LINK.sub(resolved, page)


def exported(folder: Path) -> dict[str, Card]:
    """The notebooks' pages that earlier exports have left in a folder."""
    found = {}
    for path in sorted(folder.glob("*.html")):
        page = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
        if MARK in page and path.name != "index.html":
            card = _CARD.search(page)
            title, description = map(html.unescape, card.groups()) if card else (path.stem, "")
            found[path.name] = Card(title, description, path.stem)
    return found


def index(cards: Mapping[str, Card], *, live: bool = False) -> str:
    """The front door. `cards` are by their addresses, and are listed by their titles."""
    addresses = {card.stem: f'"{html.escape(address)}"' for address, card in cards.items()}
    items = [
        f"      <li><a href={addresses[card.stem]}>{_cover(card)}<b>{html.escape(card.title)}</b>"
        f"<span>{html.escape(card.description)}</span></a></li>"
        for card in sorted(cards.values())
    ]
    starts = [words.format(addresses[stem]) for stem, words in _STARTS.items() if stem in addresses]
    return string.Template((_HERE / "index.html").read_text(encoding="utf-8")).substitute(
        mark=MARK,
        start=" ".join(starts),
        items="\n".join(items),
        footer=_LIVE if live else _EXPORTED,
    )


def _cover(card: Card) -> str:
    if not (picture := _HERE / "pictures" / f"{card.stem}.png").is_file():
        return ""
    encoded = base64.b64encode(picture.read_bytes()).decode()
    return f'<img alt="" src="data:image/png;base64,{encoded}">'
