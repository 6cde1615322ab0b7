"""The viewer's latency beside a widget that only echoes, and the error of its export.

    python -m benchmarks.viewer [row ...] [--smoke]

A pointer crosses a panel at 60 moves a second. A move's latency ends when the page shows an answer
for that position or a later one. The export's error is taken at draws of the base within ‖z‖ ≤ 3.
"""

import argparse
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import anywidget
import jax
import numpy as np

import flowlib
from benchmarks import stored
from benchmarks.browser import chromium, serve
from flowlib import flows, targets
from flowlib.export import export_site

NOTEBOOK = Path(__file__).with_name("viewer_notebook.py")
KEY = jax.random.key(0)


def _matched(target: flowlib.Target) -> flows.Flow:
    return flowlib.fit_flow_matching(KEY, target.sample(KEY, 50_000), progress_bar=False).flow


def _variational(target: flowlib.Target) -> flows.Flow:
    return flowlib.fit_variational(KEY, target, flows.bnaf(KEY, 2), progress_bar=False).flow


def _inferred(target: flowlib.Target) -> flows.Flow:
    return flowlib.infer(KEY, target, progress_bar=False).flow


ROWS: dict[str, tuple[Callable[[], flowlib.Target], Callable[[Any], Any]]] = {
    "affine": (targets.crescent, lambda target: flows.Affine([0.0, 0.0], 1.0)),
    "crescent-bnaf": (targets.crescent, _variational),
    "board-matching": (targets.checkerboard, _matched),
    "forty-matching": (targets.gaussian_mixture, _matched),
    "forty-infer": (targets.gaussian_mixture, _inferred),
    "funnel-infer": (targets.funnel, _inferred),
}


class Echo(anywidget.AnyWidget):
    """The least that any widget could do: one message in flight, sent straight back."""

    _esm = """export default { render({ model, el }) {
        const pad = el.appendChild(document.createElement("div"));
        pad.className = "echo";
        pad.style.height = "100px";
        let [flying, latest] = [false, null];
        const send = () => {
            if (flying || latest === null) return;
            model.send({ at: latest });
            [flying, latest] = [true, null];
        };
        pad.onpointermove = (event) => {
            const { left, width } = pad.getBoundingClientRect();
            latest = (event.clientX - left) / width;
            send();
        };
        model.on("msg:custom", ({ at }) => {
            flying = false;
            send();
            pad.textContent = pad.dataset.value = at;
        });
    } };"""

    def __init__(self) -> None:
        super().__init__()
        self.on_msg(lambda widget, message, buffers: self.send(message))


# `shown` holds the answered position in units where the pad runs from `low` to `high`.
CROSS = """async ([pad, shown, low, high, moves]) => {
    const move = (share) => {
        const { left, top, width, height } = pad.getBoundingClientRect();
        const [clientX, clientY] = [left + share * width, top + 0.45 * height];
        pad.dispatchEvent(new PointerEvent("pointermove", { pointerId: 1, clientX, clientY }));
    };
    const pause = (ms) => new Promise((resume) => setTimeout(resume, ms));
    const answered = () => (parseFloat(shown.dataset.value) - low) / (high - low);
    const exact = () => shown.closest("[data-state=stored]") === null;
    move(0.3);
    do await pause(100); while (!exact() || !(Math.abs(answered() - 0.3) < 1e-3));
    const [waiting, latencies] = [[], []];
    const observer = new MutationObserver(() => {
        while (exact() && waiting.length && waiting[0].share < answered() + 1e-4) {
            latencies.push(performance.now() - waiting.shift().time);
        }
    });
    observer.observe(shown, { attributeFilter: ["data-value"] });
    for (let k = 1; k <= moves; k++) {
        waiting.push({ share: 0.3 + (0.4 * k) / moves, time: performance.now() });
        move(waiting.at(-1).share);
        await pause(1000 / 60);
    }
    while (waiting.length) await pause(20);
    observer.disconnect();
    return latencies;
}"""

# Moves are made in the page, since thousands of round trips through Playwright would take minutes.
SWEEP = """(root, places) => places.map(([u, v]) => {
    const plot = root.querySelector("[data-space=z] .fv-plot");
    const { left, top, width, height } = plot.getBoundingClientRect();
    const [clientX, clientY] = [left + width * (1 + u) / 2, top + height * (1 - v) / 2];
    plot.dispatchEvent(new PointerEvent("pointermove", { pointerId: 1, clientX, clientY }));
    const read = (name) => root.querySelector(`[data-row=${name}]`).dataset.value.split(" ");
    return [read("z").map(Number), read("x").map(Number)];
})"""


def _window(page: Any, space: str) -> list[float]:
    handle = page.locator(f"[data-space={space}] .fv-handle")
    return [float(handle.get_attribute(f"aria-value{end}")) for end in ("min", "max")]


def latencies(page: Any, rounds: int, moves: int) -> dict[str, float]:
    """The median latency in ms of the echo and of each panel, taken in turns."""
    page.locator("[data-state=exact]").wait_for()
    echo = page.locator(".echo").element_handle()
    found: dict[str, list[float]] = {"echo": [], "z": [], "x": []}
    for _ in range(rounds):
        found["echo"] += page.evaluate(CROSS, [echo, echo, 0, 1, moves])
        for space in "zx":
            pad = page.locator(f"[data-space={space}] .fv-plot")
            pad.hover()
            page.mouse.down()
            parts = [part.element_handle() for part in (pad, page.locator(f"[data-row={space}]"))]
            found[space] += page.evaluate(CROSS, [*parts, *_window(page, space), moves])
            page.mouse.up()
    return {name: float(np.median(times)) for name, times in found.items()}


def export_errors(page: Any, flow: flows.Flow) -> list[float]:
    """As shares of a panel's width, the worst gaps: x from Φ(z), and z from the pointer."""
    wanted = np.random.default_rng(0).standard_normal((4000, 2))
    page.locator("[data-space=z] .fv-plot").hover()
    page.mouse.down()
    wanted = wanted[np.linalg.norm(wanted, axis=1) <= 3]
    places = (wanted / _window(page, "z")[1]).tolist()
    z, x = np.array(page.locator(".flowlib-viewer").evaluate(SWEEP, places)).transpose(1, 0, 2)
    with jax.enable_x64(True):
        gaps = {"x": x - np.asarray(flow.forward(z)), "z": z - wanted}
    return [np.linalg.norm(gaps[k], axis=1).max() / np.ptp(_window(page, k)) for k in "xz"]


def run(name: str, smoke: bool) -> list[str]:
    """One row of the table."""
    make_target, fit = ROWS[name]
    flow = fit(make_target())
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        os.environ["FLOWLIB_BENCHMARK_FLOW"] = saved = str(Path(folder, f"{name}.flow"))
        flowlib.save(saved, flow)
        page = browser.new_page(viewport={"width": 1100, "height": 1000})
        page.set_default_timeout(300_000)
        with serve("marimo", "run", NOTEBOOK) as address:
            page.goto(address)
            ms = latencies(page, *((1, 10) if smoke else (5, 90)))
        cells = [f"{ms['echo']:.0f} ms", *(f"{ms[space] / ms['echo']:.2f}" for space in "zx")]
        errors = ["–", "–"]
        if flow.dim == 2 and not smoke:
            page.goto(export_site(Path(folder), [NOTEBOOK]).with_stem(NOTEBOOK.stem).as_uri())
            errors = [f"{gap:.2%}" for gap in export_errors(page, flow)]
    return [name, *cells, *errors]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", nargs="*", help=f"any of: {', '.join(ROWS)}")
    parser.add_argument("--smoke", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"no such row: {', '.join(unknown)}")
    stored.print_table(
        ["row", "echo", "z / echo", "x / echo", "export: x from Φ(z)", "export: z from pointer"],
        (
            run(name, options.smoke)
            for name in options.rows or (["affine"] if options.smoke else ROWS)
        ),
    )


if __name__ == "__main__":
    main()
