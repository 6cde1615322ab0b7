"""How soon each notebook answers in Chromium, and the lessons' time beside the textbook recipes'.

    python -m benchmarks.pages [--smoke] [row ...]

Times run from the request for a page. It is finished when no cell is still being computed.
"""

import argparse
import contextlib
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
from playwright.sync_api import Browser, Page

from benchmarks import stored
from benchmarks.browser import IS_FINISHED, chromium, serve
from flowlib.export import gallery

NOTEBOOKS = {path.stem: path for path in gallery.notebooks()}
COVERING = "checkerboard", "neutra", "variational", "crescent"  # the recipes of the textbook
PATIENCE = 600_000  # ms

# The page keeps its own times, since a look from outside comes up to half a second late.
CLOCK = f"""window.times = {{}};
(function look() {{
    const now = performance.now() / 1000;
    const widgets = [...document.querySelectorAll("marimo-anywidget")];
    const hasPad = widgets.some((widget) => widget.shadowRoot?.querySelector("canvas"));
    const hasPicture = hasPad || document.querySelector("figure img");
    if (document.querySelector("h1") && hasPicture) times.picture ??= now;
    if (!({IS_FINISHED})()) times.busy = now;
    setTimeout(look, times.picture ? 100 : 20);
}})();"""
IS_QUIET = "() => performance.now() / 1000 > times.busy + 1.5"
IS_DIMMED = "(output) => getComputedStyle(output).opacity < 0.5"
# Changes a menu, and gives the seconds until the frame in which some output is dimmed.
CHANGE = f"""async ([menu, output]) => {{
    const start = performance.now();
    menu.selectedIndex += 1;
    menu.dispatchEvent(new Event("change", {{ bubbles: true }}));
    do await new Promise(requestAnimationFrame); while (!({IS_DIMMED})(output));
    return (performance.now() - start) / 1000;
}}"""


@contextlib.contextmanager
def empty_cache() -> Iterator[None]:
    """For the servers that are started in this block."""
    with tempfile.TemporaryDirectory() as os.environ["FLOWLIB_CACHE_DIR"]:
        yield


@contextlib.contextmanager
def tab(browser: Browser) -> Iterator[Page]:
    """A blank page, in a browser that has none of marimo's files yet."""
    with browser.new_context(viewport={"width": 1200, "height": 900}) as context:
        context.set_default_timeout(PATIENCE)
        context.add_init_script(CLOCK)
        yield context.new_page()


@contextlib.contextmanager
def afresh(browser: Browser, name: str) -> Iterator[Page]:
    """A notebook's finished page, from a new server and an empty cache."""
    with (
        empty_cache(),
        serve("marimo", "run", NOTEBOOKS[name]) as address,
        tab(browser) as page,
    ):
        visit(page, address)
        yield page


def visit(page: Page, address: str) -> dict[str, float]:
    """Go to a notebook and wait until it is finished. Gives the times that the page kept."""
    page.goto(address)
    page.wait_for_function(IS_QUIET, polling=200)
    return page.evaluate("times")


def one_page(browser: Browser, notebook: Path, query: str = "") -> list[float]:
    """With a new server and an empty cache; on a second visit; and after a restart."""
    with empty_cache():
        with serve("marimo", "run", notebook) as address, tab(browser) as page:
            cold, warm = (visit(page, address + query) for _ in range(2))
        with serve("marimo", "run", notebook) as address, tab(browser) as page:
            restarted = visit(page, address + query)
    return [cold["picture"], cold["busy"], warm["busy"], restarted["busy"]]


def strokes(browser: Browser) -> dict[str, float]:
    """In the picture notebook, the seconds from a stroke to moving draws and to a finished fit."""
    with afresh(browser, "picture") as page:
        box = page.locator(".flowlib-sketch canvas").bounding_box()
        assert box is not None
        page.mouse.move(box["x"] + 20, box["y"] + 20)
        page.mouse.down()
        page.mouse.move(box["x"] + 300, box["y"] + 40, steps=5)
        page.mouse.up()
        start = time.perf_counter()
        caption = page.locator(".flowlib-monitor figcaption").first
        while not caption.count() or "after 100 steps" in caption.inner_text():
            page.wait_for_timeout(30)
        moving = time.perf_counter() - start
        output = page.locator("[id^=output-]", has_text="That is a replay")
        while output.evaluate(IS_DIMMED):
            page.wait_for_timeout(30)
        return {"moving draws": moving, "a finished fit": time.perf_counter() - start}


def changes(browser: Browser) -> dict[str, float]:
    """On the checkerboard, the seconds from a change to dimming, and until its work has stopped."""
    with afresh(browser, "checkerboard") as page:
        menu = page.locator("marimo-dropdown", has_text="Seed").locator("select")
        batch = page.locator("marimo-dropdown", has_text="Batch").locator("select")
        first, second = (
            page.locator("[id^=output-]", has_text=words).element_handle()
            for words in ("The flow puts", "The loss went from")
        )
        idle = page.evaluate(CHANGE, [batch.element_handle(), first])
        page.get_by_text("Draws after").first.wait_for()
        batch.select_option("512")  # whose cells are in the cache, so only the old fit is at work
        changed_back = _seconds_until_the_server_rests()
        batch.select_option("256")
        page.locator(".flowlib-monitor").wait_for()
        busy = page.evaluate(CHANGE, [menu.element_handle(), second])
        page.get_by_text("Draws after").first.wait_for()
        page.goto("about:blank")
        rest = _seconds_until_the_server_rests()
    return {
        "dimming, when idle": idle,
        "dimming, during a fit": busy,
        "work stopping, on a change": changed_back,
        "work stopping, on leaving": rest,
    }


def _seconds_until_the_server_rests() -> float:
    (server,) = (own for own in psutil.Process().children() if "marimo" in own.cmdline())
    start = time.perf_counter()
    while server.cpu_percent(interval=0.2) > 20:
        pass
    return time.perf_counter() - start


def beside_the_textbook(browser: Browser, smoke: bool) -> list[float]:
    """The lessons in order, from one server and one empty cache; and then the recipes."""
    from benchmarks import textbook

    with empty_cache(), serve("flowlib", "run") as address, tab(browser) as page:
        ours = sum(visit(page, f"{address}/?file={name}.py")["busy"] for name in COVERING)
    for row in textbook.ROWS:
        textbook.store(row, smoke)
    recipes = [stored.read(f"textbook_{row}", smoke) for row in textbook.ROWS]
    # As one notebook, the recipes would pay for their imports once.
    theirs = recipes[0]["process"] - recipes[0]["seconds"] + sum(own["seconds"] for own in recipes)
    stored.write("pages_textbook", {"lessons": ours, "recipes": theirs}, smoke)
    return [ours, theirs, ours / theirs]


def main() -> None:
    rows = [*NOTEBOOKS, "answers", "textbook"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(rows)}; by default all")
    parser.add_argument("--smoke", action="store_true", help="one page, at its least settings")
    given = parser.parse_args()
    if unknown := set(given.rows) - set(rows):
        parser.error(f"there is no row {unknown.pop()}")
    chosen = given.rows or (["picture"] if given.smoke else rows)
    query = "?steps=500" if given.smoke else ""
    with chromium() as browser:
        stored.print_table(
            ["page", "text and a picture", "cold", "warm", "warm, on a new server"],
            ([n, *one_page(browser, NOTEBOOKS[n], query)] for n in chosen if n in NOTEBOOKS),
        )
        if "answers" in chosen:
            found = strokes(browser) | changes(browser)
            stored.print_table(["wait", "seconds"], found.items())
        if "textbook" in chosen:
            times = beside_the_textbook(browser, given.smoke)
            stored.print_table(["lessons, s", "recipes, s", "ratio"], [times])


if __name__ == "__main__":
    main()
