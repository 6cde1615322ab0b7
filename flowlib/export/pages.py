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

# Every exported page has this, and a later export replaces no file that lacks it.
MARK = '<meta name="generator" content="flowlib export" />'

_HERE = Path(__file__).parent
_CDN = r"https://cdn\.jsdelivr\.net/npm/@marimo-team/frontend@[^/]+/dist"
# A page carries its own card, so that a later export can list it without its notebook.
_CARD = re.compile(r'<meta name="flowlib-card" title="([^"]*)" content="([^"]*)" />')

# The index's words: where to start, if the site has that notebook, and two versions of its footer.
_STARTS = {
    "checkerboard": "New to flows? Start with <a href={}>the checkerboard</a>, and read in order.",
    "your_model": "If you have a model that NUTS gets wrong, go to <a href={}>your own model</a>.",
}
_LIVE = "Each notebook computes as you watch. To edit one, run <code>flowlib copy work</code>."
_EXPORTED = (
    "These pages need no network and no Python. Films play and gradient viewers drag; other "
    "controls stay as they were set."
)

# A link to a notebook's file, with any options and any anchor. Its quote marks are escaped, since a
# cell's output is HTML within JSON. A link that led nowhere in an earlier export has kept its
# address as `data-href`.
_LINK = re.compile(
    r'(?:href|class=\\"flowlib-absent\\" data-href)=\\"'
    r'(?P<address>\?file=(?P<file>[\w%.-]+)[^"#]*?(?P<anchor>#[^"]*?)?)\\"'
)


def notebook(page: str, card: Card) -> str:
    """marimo's export, with nothing left to fetch from its CDN."""
    entry = re.search(rf'<script [^<>]*src="{_CDN}/assets/([^"]+)"[^<>]*></script>', page)
    if entry is None:
        raise ValueError("This marimo writes pages in an unknown form. Install marimo 0.26.")
    entry_tag, entry_file = entry.group(0, 1)
    styles = re.findall(rf'<link rel="stylesheet"[^<>]*href="{_CDN}/assets/([^"]+)"', page)

    # start.js takes the place of marimo's script, and loads it and the styles from the site itself.
    folder = assets.folder_name()
    loader = (_HERE / "start.js").read_text(encoding="utf-8")
    replacement = (
        f'{MARK}<link rel="icon" href="{folder}/favicon.ico" />'
        f'<meta name="flowlib-card" title="{html.escape(card.title)}" '
        f'content="{html.escape(card.description)}" />'
        f'<script data-folder="{folder}" data-entry="{entry_file}" '
        f'data-styles="{" ".join(styles)} flowlib.css">{loader}</script>'
    )
    page = page.replace(entry_tag, replacement)
    return re.sub(rf'\s*<link [^<>]*href="{_CDN}/[^<>]*>', "", page)


def linked(page: str, links: Mapping[str, str]) -> str:
    """A page whose links to notebooks, such as `?file=neutra.py#top`, lead to their pages.

    `links` gives the page of each notebook file. A link to any other becomes plain text that says
    so, until an export adds that notebook.
    """

    def resolved(link: re.Match[str]) -> str:
        name = links.get(unquote(link["file"]))
        if name is None:
            return rf"class=\"flowlib-absent\" data-href=\"{link['address']}\""
        return rf"href=\"{quote(name)}{link['anchor'] or ''}\""

    return _LINK.sub(resolved, page)


def exported(folder: Path) -> dict[str, Card]:
    """The notebooks' pages that earlier exports have left in a folder."""
    cards = {}
    for path in sorted(folder.glob("*.html")):
        if not path.is_file() or path.name == "index.html":
            continue
        page = path.read_text(encoding="utf-8", errors="replace")
        if MARK in page:
            tag = _CARD.search(page)
            title, description = map(html.unescape, tag.groups()) if tag else (path.stem, "")
            cards[path.name] = Card(title, description, path.stem)
    return cards


def index(cards: Mapping[str, Card], *, live: bool = False) -> str:
    """The front page, which lists notebooks in the order of their titles.

    Args:
        cards: The card of each notebook, by the address of its page.
        live: Whether a server runs the notebooks, so that they are not an export.
    """
    addresses = {card.stem: f'"{html.escape(address)}"' for address, card in cards.items()}
    items = [
        f"      <li><a href={addresses[card.stem]}>{_cover(card)}<b>{html.escape(card.title)}</b>"
        f"<span>{html.escape(card.description)}</span></a></li>"
        for card in sorted(cards.values())
    ]
    starts = [words.format(addresses[stem]) for stem, words in _STARTS.items() if stem in addresses]

    template = string.Template((_HERE / "index.html").read_text(encoding="utf-8"))
    return template.substitute(
        mark=MARK,
        start=" ".join(starts),
        items="\n".join(items),
        footer=_LIVE if live else _EXPORTED,
    )


def _cover(card: Card) -> str:
    """A packaged notebook's picture, as an element that needs no further file."""
    picture = _HERE / "pictures" / f"{card.stem}.png"
    if not picture.is_file():
        return ""
    encoded = base64.b64encode(picture.read_bytes()).decode()
    return f'<img alt="" src="data:image/png;base64,{encoded}">'
