"""Takes the README's picture of the front page. Run it as `python -m scripts.front_page`."""

from pathlib import Path

from benchmarks.browser import chromium, serve

PICTURE = Path(__file__).parent.parent / "docs" / "notebooks.png"


def main() -> None:
    with serve("flowlib", "run") as address, chromium() as browser:
        page = browser.new_page(viewport={"width": 1200, "height": 600})
        page.goto(address)
        page.locator("ol, ul").first.screenshot(path=PICTURE)


if __name__ == "__main__":
    main()
