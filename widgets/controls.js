// Everything around the panels: the choices above them, and the readout and HMC controls below.

import { format, html, say } from "./dom.js";

export const ARROWS = {
  score: { label: "∇ log p̃", meaning: "the target's score, in x" },
  pulled: { label: "Jᵀ∇ log p̃", meaning: "that score, pulled back to z" },
  volume: { label: "∇ log |det J|", meaning: "toward where the flow expands" },
  sum: { label: "sum", meaning: "NeuTra's force, ideally −z" },
};
const POINTS = {
  z: { label: "z", meaning: "the point in the base" },
  x: { label: "x = Φ(z)", meaning: "its image" },
};
const SAMPLERS = { neutra: "NeuTra", plain: "Plain HMC" };
const STEP_SIZES = [0.005, 0.01, 0.02, 0.03, 0.05, 0.07, 0.1, 0.15, 0.2, 0.3, 0.5, 0.7, 1, 1.5];

const swatch = (name) => html("span", { class: `fv-swatch fv-${name}`, "aria-hidden": true });

/** The target's name, the coordinates on show, and which layers are drawn. */
export class Toolbar {
  constructor({ chose, toggled }) {
    this.title = html("span", { class: "fv-title" });
    this.menus = ["Horizontal", "Vertical"].map((direction, k) => {
      const menu = html("select", { "aria-label": `${direction} coordinate` });
      menu.addEventListener("change", () => chose(k, Number(menu.value)));
      return menu;
    });
    this.slice = html("span", { class: "fv-slice" }, "slice", this.menus[0], "×", this.menus[1]);
    this.boxes = {};
    this.labels = {};
    for (const [name, text] of Object.entries({ grid: "grid", time: "path in time", draws: "" })) {
      this.boxes[name] = html("input", { type: "checkbox", checked: "", "data-layer": name });
      this.boxes[name].addEventListener("change", toggled);
      this.labels[name] = html("label", {}, this.boxes[name], html("span", {}, text));
    }
    const layers = html("span", { class: "fv-layers" }, ...Object.values(this.labels));
    this.element = html("div", { class: "fv-toolbar" }, this.title, this.slice, layers);
  }

  shows(layer) {
    return this.boxes[layer].checked;
  }

  /** A menu does not offer the other's coordinate, so stepping through it leaves that alone. */
  setChosen(chosen) {
    this.menus.forEach((menu, k) => {
      for (const option of menu.options) option.disabled = option.index === chosen[1 - k];
      menu.value = chosen[k];
    });
  }

  setScene({ name, names, continuous, x, draws }, chosen, live) {
    this.title.textContent = name;
    this.slice.hidden = names.length <= 2 || !x;
    for (const menu of this.menus) {
      menu.replaceChildren(...names.map((text, value) => html("option", { value }, text)));
      menu.disabled = !live;
      if (!live) menu.title = "Another slice needs a running kernel.";
    }
    this.setChosen(chosen);
    this.labels.time.hidden = !continuous;
    this.labels.draws.hidden = !draws;
    if (!draws) return;
    const [all, divergent] = draws.counts.map((count) => count.toLocaleString("en"));
    const marked = html("span", { class: "fv-divergent" }, `✕ ${divergent} divergent`);
    this.labels.draws.lastChild.replaceChildren(`${all} draws, `, marked);
  }
}

/** The numbers at the handle, which are also the arrows' legend. */
export class Readout {
  constructor() {
    this.rows = {};
    const lines = Object.entries({ ...POINTS, ...ARROWS }).map(([name, { label, meaning }]) => {
      const cells = [0, 1, 2].map(() => html("span", { role: "cell", class: "fv-number" }));
      const symbol = html("span", { class: "fv-symbol" }, swatch(name), label);
      const about = html("span", { class: "fv-meaning" }, meaning);
      const heading = html("span", { role: "rowheader" }, symbol, about);
      const row = html("div", { role: "row", "data-row": name }, heading, ...cells);
      this.rows[name] = { cells, row };
      return row;
    });
    const headings = ["", "across", "up", "size"].map((text) =>
      html("span", { role: "columnheader", class: "fv-number" }, text),
    );
    this.scalars = [html("span"), html("span")];
    headings[0].className = "fv-scalars";
    headings[0].append(...this.scalars);
    const top = html("div", { role: "row" }, ...headings);
    const table = { class: "fv-readout", role: "table", "aria-label": "Values at the point" };
    this.element = html("div", table, top, ...lines);
  }

  show(reading, scene) {
    for (const [name, { row, cells }] of Object.entries(this.rows)) {
      const vector = reading[name] ?? [];
      if (!vector.length) for (const cell of cells) say(cell, "–");
      const step = (k) => name in POINTS && scene[name].half[k] / 1000;
      row.dataset.value = vector.join(" ");
      vector.forEach((value, k) => say(cells[k], format(value, step(k))));
      if (name in ARROWS && vector.length) say(cells[2], format(Math.hypot(...vector)));
    }
    say(this.scalars[0], `log p̃ = ${format(reading.logDensity, 0.01)}`);
    say(this.scalars[1], `log |det J| = ${format(reading.logDet, 0.01)}`);
  }
}

/** Launching a pair of trajectories, and how each one ended. */
export class Launcher {
  /** `changed()` is called whenever `settings` has changed. They are null with no trajectory. */
  constructor(live, changed) {
    this.seed = null;
    const slider = (text, attributes, value) => {
      const input = html("input", { type: "range", "aria-label": text, ...attributes });
      const output = html("output");
      const show = () => {
        output.textContent = value(input);
        input.setAttribute("aria-valuetext", value(input));
      };
      input.addEventListener("input", () => (show(), changed()));
      show();
      const element = html("label", {}, html("span", {}, text), input, output);
      const write = (position) => ((input.value = position), show());
      return { read: () => value(input), write, input, element };
    };
    const sizes = { min: 0, max: STEP_SIZES.length - 1, value: STEP_SIZES.indexOf(0.1) };
    this.step = slider("Step size", sizes, (input) => STEP_SIZES[input.value]);
    this.steps = slider("Steps", { min: 1, max: 100, value: 25 }, (input) => Number(input.value));
    const button = (text, style, seed) => {
      const element = html("button", { type: "button", class: style }, text);
      element.addEventListener("click", () => {
        this.seed = seed();
        changed();
      });
      return element;
    };
    const launch = button("Launch HMC", "fv-primary", () => (this.seed ?? 0) + 1);
    this.clear = button("Clear", "", () => (launch.focus(), null));
    this.outcome = html("div", { class: "fv-outcome", "aria-live": "polite" });
    const buttons = html("div", { class: "fv-buttons" }, launch, this.clear);
    const parts = [buttons, this.step.element, this.steps.element, this.outcome];
    this.element = html("fieldset", { class: "fv-launcher", "aria-label": "HMC" }, ...parts);
    this.element.disabled = !live;
    this.hint = live
      ? "Follow a trajectory with the flow and one without, from the same point and momentum."
      : "HMC needs a running kernel. Open this notebook with marimo to launch a trajectory.";
    this.show({});
  }

  /** What the reader has set, which another launcher can take. */
  get state() {
    return [this.seed, this.step.input.value, this.steps.input.value];
  }

  set state([seed, step, steps]) {
    this.seed = seed;
    this.step.write(step);
    this.steps.write(steps);
  }

  get settings() {
    return this.seed && { seed: this.seed, step: this.step.read(), steps: this.steps.read() };
  }

  show(trajectories) {
    const lines = Object.entries(trajectories).map(([name, { energyError, diverged, z }]) => {
      const chance = Math.round(100 * Math.min(1, Math.exp(-energyError)));
      const verdict = diverged
        ? `diverged at step ${z.length - 1}`
        : `acceptance probability ${chance}%`;
      return html(
        "div",
        { "data-outcome": name, "data-value": energyError },
        html("b", {}, swatch(name), SAMPLERS[name]),
        html("span", {}, `energy error ${format(energyError)}`),
        html("span", { class: diverged ? "fv-divergent" : "" }, verdict),
      );
    });
    this.clear.hidden = !lines.length;
    this.outcome.replaceChildren(...(lines.length ? lines : [this.hint]));
  }
}
