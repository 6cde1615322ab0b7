"""A viewer on a page, handled as a reader would."""

import contextlib
from pathlib import Path

import numpy as np
from playwright.sync_api import expect

NOTEBOOK = Path(__file__).with_name("viewers.py")
ROOT = Path(__file__).parents[2]

SWEEP = """(root, [space, places]) => places.map(([u, v]) => {
    const plot = root.querySelector(`[data-space=${space}] .fv-plot`);
    const { left, top, width, height } = plot.getBoundingClientRect();
    const [clientX, clientY] = [left + width * (1 + u) / 2, top + height * (1 - v) / 2];
    plot.dispatchEvent(new PointerEvent("pointermove", { pointerId: 1, clientX, clientY }));
    const handle = plot.querySelector(".fv-handle").getBoundingClientRect();
    const centre = [handle.x + handle.width / 2, handle.y + handle.height / 2];
    const found = { miss: [centre[0] - clientX, centre[1] - clientY] };
    for (const { dataset } of root.querySelectorAll("[data-row]")) {
        found[dataset.row] = dataset.value.split(" ").map(parseFloat);
    }
    return found;
})"""

expect.set_options(timeout=120_000)


@contextlib.contextmanager
def visit(browser, address, **options):
    """A page that may not raise, open a dialog, or ask another host for anything."""
    faults = []
    with browser.new_context(**{"viewport": {"width": 1100, "height": 900}} | options) as context:
        context.set_default_timeout(120_000)

        def refuse(route):
            faults.append(route.request.url)
            route.abort()

        context.route(lambda url: url.startswith("http") and "//127.0.0.1:" not in url, refuse)
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.goto(address)
        yield page
    assert not faults


def run_all(page):
    runs = []
    page.on("request", lambda request: "/runs" in request.url and runs.append(request))
    for _ in range(30):  # marimo ignores the button until its kernel is up
        if not runs:
            page.get_by_test_id("run-button").last.click()
            page.wait_for_timeout(2000)


def menu(page, label):
    return page.locator("marimo-dropdown").filter(has_text=label).first.locator("select")


def opacity(locator):
    return locator.evaluate(
        """(element) => {
            let total = 1;
            for (let e = element; e; e = e.parentElement) total *= getComputedStyle(e).opacity;
            return total;
        }"""
    )


class Viewer:
    def __init__(self, page, index):
        self.page, self.root = page, page.locator(".flowlib-viewer").nth(index)

    def find(self, selector, space=None):
        return self.root.locator(f"[data-space={space}] {selector}" if space else selector)

    def pixel(self, space, u, v):
        """The screen position of (u, v), where the panel is [−1, 1]²."""
        plot = self.find(".fv-plot", space)
        plot.evaluate("plot => plot.scrollIntoView({ block: 'center', behavior: 'instant' })")
        box = plot.bounding_box()
        return box["x"] + box["width"] * (1 + u) / 2, box["y"] + box["height"] * (1 - v) / 2

    def drag(self, space, u, v, *, steps=3, release=True):
        start, end = self.pixel(space, 0.5, 0.5), self.pixel(space, u, v)
        self.page.mouse.move(*start)
        self.page.mouse.down()
        self.page.mouse.move(*end, steps=steps)
        if release:
            self.page.mouse.up()

    def wait(self, state="exact"):
        expect(self.root).to_have_attribute("data-state", state)
        return self

    def rows(self):
        found = self.find("[data-row]").evaluate_all(
            "rows => rows.map((row) => ({...row.dataset}))"
        )
        return {row["row"]: np.array(row["value"].split(), float) for row in found}

    def window(self, space):
        """The least and greatest value along the panel's horizontal axis."""
        handle = self.find(".fv-handle", space)
        return [float(handle.get_attribute(f"aria-value{end}")) for end in ("min", "max")]

    def sweep(self, space, places):
        """Drag to each place. Gives each row of the readout, and the handle's miss in pixels."""
        self.drag(space, 0, 0, release=False)
        found = self.root.evaluate(SWEEP, [space, places.tolist()])
        self.page.mouse.up()
        rows = {name: np.array([own[name] for own in found], float) for name in found[0]}
        assert all(own.shape == (len(places), 2) for own in rows.values())
        return rows, np.linalg.norm(rows.pop("miss"), axis=1)
