// One panel: its axes, its handle, and the arrows and paths that follow the handle.

import { Arrows } from "./arrows.js";
import { BASELINE, paint } from "./backdrop.js";
import { clamp, format, html, isFinitePair, svg, ticks, update } from "./dom.js";

const KEYS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowDown: [0, -1], ArrowUp: [0, 1] };

export class Panel {
  /** `moved(at)` follows every move of the handle, and `released()` the end of a drag. */
  constructor(space, title, labels, { moved, released }) {
    Object.assign(this, { space, moved, released, width: 0, height: 0, held: false });
    this.canvas = html("canvas");
    this.axes = svg("g", { class: "fv-axes" });
    this.paths = svg("g");
    const local = ["ellipse", "time", "time-start"].map((n) => svg("path", { class: `fv-${n}` }));
    [this.ellipse, this.time, this.timeStart] = local;
    this.arrows = new Arrows(labels);
    this.handle = html("div", {
      class: "fv-handle",
      tabindex: 0,
      role: "slider",
      "aria-roledescription": "draggable point",
      "aria-label": `Point ${space}. Arrow keys move it, and Shift takes larger steps.`,
    });
    this.plot = html(
      "div",
      { class: "fv-plot" },
      this.canvas,
      svg("svg", { "aria-hidden": true }, this.axes),
      svg("svg", { class: "fv-clipped", "aria-hidden": true }, ...local, this.paths),
      svg("svg", { "aria-hidden": true }, this.arrows.element),
      this.handle,
    );
    this.subtitle = html("span");
    const caption = html("div", { class: "fv-caption" }, html("b", {}, title), this.subtitle);
    this.element = html("div", { class: "fv-panel", "data-space": space }, caption, this.plot);
    this.listen();
  }

  listen() {
    const follow = (event) => {
      const box = this.plot.getBoundingClientRect();
      const u = (2 * (event.clientX - box.left)) / box.width - 1;
      this.moveTo([u, 1 - (2 * (event.clientY - box.top)) / box.height]);
    };
    const release = () => {
      if (!this.held) return;
      [this.held, this.pointer] = [false, null];
      this.released();
    };
    this.plot.addEventListener("pointerdown", (event) => {
      if (event.button !== 0 || !this.plane) return;
      event.preventDefault();
      this.plot.setPointerCapture((this.pointer = event.pointerId));
      this.handle.focus({ preventScroll: true, focusVisible: false });
      follow(event);
    });
    this.plot.addEventListener("pointermove", (e) => e.pointerId === this.pointer && follow(e));
    for (const name of ["pointerup", "pointercancel"]) this.plot.addEventListener(name, release);
    this.handle.addEventListener("keydown", (event) => {
      if (!KEYS[event.key] || !this.plane || event.ctrlKey || event.metaKey || event.altKey) return;
      event.preventDefault();
      event.stopPropagation(); // a notebook would move to another cell
      const step = event.shiftKey ? 1 / 7 : 1 / 70;
      // The handle may have snapped back to a stored point, so keys go on from where they aimed.
      this.moveTo((this.aim ?? this.shown).map((u, k) => u + step * KEYS[event.key][k]));
    });
    this.handle.addEventListener("keyup", (event) => KEYS[event.key] && release());
    this.handle.addEventListener("blur", () => ((this.aim = null), release()));
  }

  moveTo(units) {
    this.aim = units.map((u) => clamp(u, -1, 1));
    const at = this.aim.map((u, k) => this.plane.centre[k] + this.plane.half[k] * u);
    this.held = true;
    this.moved(this.line ? [at[0], 0] : at);
  }

  /** Draw the axes and the backdrop, at the panel's present size. */
  setScene(plane, subtitle, backdrop) {
    this.subtitle.textContent = subtitle;
    Object.assign(this, { plane, line: backdrop.line });
    [this.width, this.height] = [this.plot.clientWidth, this.plot.clientHeight];
    if (!this.width || !this.height) return;
    paint(this.canvas, { width: this.width, height: this.height, ...backdrop });
    this.axes.replaceChildren(...(plane?.names ?? []).flatMap((name, k) => this.axis(name, k)));
  }

  axis(name, k) {
    const [centre, half] = [this.plane.centre[k], this.plane.half[k]];
    const marks = ticks(centre - half, centre + half, k ? this.height : this.width);
    const upright = marks.every(({ text }) => text.length <= 3);
    const label = (text, along, away, style) => {
      const turn = k && (style === "fv-name" || !upright) ? "rotate(-90)" : "";
      const place = k ? [-away, along] : [along, this.height + away];
      return svg("text", { class: style, transform: `translate(${place}) ${turn}` }, text);
    };
    const short = name.length > 36 ? `${name.slice(0, 35)}…` : name;
    return [
      label(short, (k ? this.height : this.width) / 2, k ? 34 : 27, "fv-name"),
      ...marks.flatMap(({ value, text }) => {
        const along = this.pixel(Array(2).fill((value - centre) / half))[k];
        if (!k && along + 3.5 * text.length > this.width + 10) return []; // it would be cut off
        const d = k ? `M0,${along}h-3` : `M${along},${this.height}v3`;
        return [svg("path", { d }), label(text, along, k ? 15 : 12, "fv-tick")];
      }),
    ];
  }

  /** Put the handle at a point. One outside the panel waits, hollow, at the nearest edge. */
  setHandle(at) {
    const { centre, half, names } = this.plane;
    const units = at.map((value, k) => (value - centre[k]) / half[k]);
    this.outside = !units.every((u) => Math.abs(u) <= 1 + 1e-9);
    this.shown = units.map((u, k) => (k && this.line ? BASELINE : clamp(u || 0, -1, 1)));
    this.handle.style.transform = `translate(${this.pixel(this.shown).join("px,")}px)`;
    this.handle.classList.toggle("fv-outside", this.outside);
    const spoken = names.map((name, k) => `${name} = ${format(at[k], half[k] / 100)}`);
    update(this.handle, {
      "aria-valuemin": centre[0] - half[0],
      "aria-valuemax": centre[0] + half[0],
      "aria-valuenow": centre[0] + half[0] * this.shown[0],
      "aria-valuetext": spoken.join(", "),
    });
  }

  /** Draw `matrix` applied to a small circle of the base, and a path through time if any. */
  setLocal(matrix, path) {
    const { half } = this.plane;
    const ring = Array.from({ length: 49 }, (_, k) => {
      const [c, s] = [Math.cos, Math.sin].map((wave) => 0.25 * wave((k * Math.PI) / 24));
      const [u, v] = matrix.map(([a, b], axis) => this.shown[axis] + (a * c + b * s) / half[axis]);
      return [u, this.line ? BASELINE + 0.3 * s : v];
    });
    const points = !path ? [] : this.line ? unfold(path.toReversed()).reverse() : path;
    update(this.ellipse, { d: this.outside ? "" : this.trace(ring) });
    update(this.time, { d: this.trace(points) });
    update(this.timeStart, { d: this.dots(points.slice(0, 1)) });
  }

  /** Draw this panel's gradients from the handle. Those that `reading` lacks are left out. */
  setArrows(reading) {
    const [x, y] = this.pixel(this.shown);
    const place = (name, row) => ({
      // A gradient scales with its axis, which keeps it square to the contours on the screen.
      vector: (reading[name] ?? [0, 0]).map((g, k) => (g * this.plane.half[k]) / 3.5),
      from: [x, y + (this.line ? 16 * (row + 1 - this.arrows.parts.length) : 0)],
    });
    this.arrows.draw(place, this.width, this.height);
  }

  /** Draw HMC trajectories, given by name. */
  setTrajectories(trajectories) {
    const drawn = Object.entries(trajectories).map(([name, trajectory]) => {
      const points = this.line ? unfold(trajectory[this.space]) : trajectory[this.space];
      const d = this.trace(points);
      return svg(
        "g",
        { class: `fv-trajectory fv-${name}`, "data-trajectory": name },
        svg("path", { class: "fv-halo", d }),
        svg("path", { class: "fv-track", d }),
        svg("path", { class: "fv-steps", d: this.dots(points) }),
        svg("path", { class: "fv-end", d: this.dots(points.slice(-1)) }),
      );
    });
    this.paths.replaceChildren(...drawn.reverse());
  }

  pixel([u, v]) {
    const far = Math.max(1, Math.hypot(u, v) / 100); // a divergence keeps its direction
    return [((1 + u / far) / 2) * this.width, ((1 - v / far) / 2) * this.height];
  }

  trace(points) {
    const pixels = points.filter(isFinitePair).map((point) => this.pixel(point));
    return pixels.map((pixel, k) => `${k ? "L" : "M"}${pixel}`).join("");
  }

  dots(points) {
    return points.filter(isFinitePair).map((point) => `M${this.pixel(point)}h0`).join("");
  }
}

/** In one dimension a path would lie on top of itself, so it climbs as it goes. */
function unfold(points) {
  return points.map(([u], k) => [u, BASELINE + ((0.85 - BASELINE) * k) / (points.length - 1)]);
}
