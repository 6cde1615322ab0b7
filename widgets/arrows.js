// Labelled arrows that stay readable whatever their size and however they crowd.

import { clamp, svg } from "./dom.js";

/** An arrow's length, as a share of the panel's width: equal steps from size 0.1 to 100. */
const arrowLength = (size) => 0.085 * Math.log10(1 + Math.min(size, 300) / 0.0125);

/** SVG for arrows `{ name, label, from, vector }` in a panel of this many pixels. */
export function drawArrows(arrows, width, height) {
  const shown = arrows
    .map(({ vector: [a, b], ...arrow }) => {
      const length = Number.isFinite(a + b) ? width * arrowLength(Math.hypot(a, b)) : 0;
      return { ...arrow, length, angle: Math.atan2(-b, a) };
    })
    .filter(({ length }) => length > 9); // any shorter is hidden by the handle
  const taken = shown.flatMap((arrow) =>
    [0, 0.25, 0.5, 0.75, 0.97].map((share) => ({ ...along(arrow, share), wide: 4, high: 4 })),
  );
  const shafts = shown.map(({ name, from, length, angle }) => {
    const d = `M0,0H${length - 8}M${length},0l-10,-4.2l2,4.2l-2,4.2z`;
    const transform = `translate(${from}) rotate(${(angle * 180) / Math.PI})`;
    const attributes = { class: `fv-arrow fv-${name}`, "data-arrow": name, transform };
    return svg("g", attributes, svg("path", { class: "fv-halo", d }), svg("path", { d }));
  });
  const labels = shown.map((arrow) => {
    const { x, y } = findRoom(arrow, taken, width, height);
    return svg("text", { class: `fv-label fv-${arrow.name}`, x, y }, arrow.label);
  });
  return [...shafts, ...labels];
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
