// Labelled arrows that stay readable whatever their size and however they crowd.

import { clamp, svg, update } from "./dom.js";

/** An arrow's length, as a share of the panel's width: equal steps from size 0.1 to 100. */
const arrowLength = (size) => 0.085 * Math.log10(1 + Math.min(size, 300) / 0.0125);

export class Arrows {
  /** `labels` maps each arrow's name to its label. */
  constructor(labels) {
    this.parts = Object.entries(labels).map(([name, label]) => ({
      name,
      label,
      shaft: svg("path", { class: `fv-arrow fv-${name}`, "data-arrow": name }),
      halo: svg("path", { class: "fv-halo" }),
      text: svg("text", { class: `fv-label fv-${name}`, visibility: "hidden" }, label),
    }));
    const shafts = this.parts.flatMap(({ halo, shaft }) => [halo, shaft]);
    this.element = svg("g", {}, ...shafts, ...this.parts.map(({ text }) => text));
  }

  /** Draw each arrow as `place(name, row)` gives it, `{ from, vector }`, in a panel this large. */
  draw(place, width, height) {
    const arrows = this.parts.map((part, row) => {
      const { from, vector } = place(part.name, row);
      const [size, angle] = [Math.hypot(...vector), Math.atan2(-vector[1], vector[0])];
      const length = Number.isFinite(size) ? width * arrowLength(size) : 0;
      const arrow = { ...part, from, length, angle, shown: length > 9 }; // or the handle hides it
      return arrow.shown ? keptInside(arrow, [width, height]) : arrow;
    });
    const taken = arrows
      .filter(({ shown }) => shown)
      .flatMap((arrow) => [0, 0.25, 0.5, 0.75, 0.97].map((share) => along(arrow, share)))
      .map((point) => ({ ...point, wide: 4, high: 4 }));
    for (const arrow of arrows) {
      const d = arrow.shown ? outline(arrow) : "";
      for (const path of [arrow.halo, arrow.shaft]) update(path, { d });
      update(arrow.text, { visibility: arrow.shown ? "visible" : "hidden" });
      if (!arrow.shown) continue;
      const { x, y } = findRoom(arrow, taken, width, height);
      update(arrow.text, { transform: `translate(${Math.round(x)},${Math.round(y)})` });
    }
  }
}

/** An arrow that would leave the panel slides back along itself, and then aside if it must. */
function keptInside(arrow, sides) {
  const reach = [Math.cos, Math.sin].map((wave) => arrow.length * wave(arrow.angle));
  const excess = (at, k) => at - clamp(at, 0, sides[k]);
  const back = Math.max(...reach.map((r, k) => (r ? excess(arrow.from[k] + r, k) / r : 0)));
  const from = arrow.from.map((at, k) => at - back * reach[k]);
  return { ...arrow, from: from.map((at, k) => at - excess(at, k)) };
}

function outline({ from, length, angle }) {
  const [c, s] = [Math.cos(angle), Math.sin(angle)];
  const at = (back, side) => [
    from[0] + (length - back) * c - side * s,
    from[1] + (length - back) * s + side * c,
  ];
  return `M${from}L${at(8, 0)}M${at(0, 0)}L${at(10, -4.2)}L${at(8, 0)}L${at(10, 4.2)}z`;
}

function along({ from, length, angle }, share) {
  const reach = share * length;
  return { x: from[0] + reach * Math.cos(angle), y: from[1] + reach * Math.sin(angle) };
}

/** Take a box for a label: near its arrow's tip, inside the panel, and clear of those taken. */
function findRoom(arrow, taken, width, height) {
  const [tip, wide, high] = [along(arrow, 1), 3.3 * arrow.label.length + 4, 8];
  const spots = [7, 20, 36].flatMap((gap) =>
    [0, 0.6, -0.6, 1.2, -1.2, 1.7, -1.7].map((turn) => {
      const [c, s] = [Math.cos(arrow.angle + turn), Math.sin(arrow.angle + turn)];
      const reach = gap + Math.min(wide / Math.abs(c), high / Math.abs(s));
      const x = clamp(tip.x + reach * c, wide + 2, width - wide - 2);
      return { x, y: clamp(tip.y + reach * s, high + 2, height - high - 2), wide, high };
    }),
  );
  const apart = (a, b) =>
    Math.abs(a.x - b.x) > a.wide + b.wide || Math.abs(a.y - b.y) > a.high + b.high;
  const spot = spots.find((spot) => taken.every((other) => apart(spot, other))) ?? spots[0];
  taken.push(spot);
  return spot;
}
