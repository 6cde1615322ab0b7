// One panel of a film: its axes, and the layers of a shot at one moment.

import { html, ticks } from "./dom.js";

const MARGIN = { left: 44, bottom: 42, top: 10, right: 8 }; // equal sums, so the plot is square

export class Screen {
  constructor(title) {
    this.canvas = html("canvas", { role: "img", "aria-label": title || "Moving points" });
    const caption = title && html("div", { class: "ff-title" }, title);
    this.element = html("div", { class: "ff-screen" }, caption, this.canvas);
  }

  /** Clear the panel for a view of the coordinates `axes` between `low` and `high`. */
  begin(reel, axes, low, high) {
    const [side, density] = [this.canvas.clientWidth, devicePixelRatio];
    const pixels = Math.round(side * density);
    if (this.canvas.width !== pixels) this.canvas.width = this.canvas.height = pixels;
    const pen = (this.pen = this.canvas.getContext("2d"));
    pen.reset();
    pen.scale(density, density);
    const [width, height] = [side - MARGIN.left - MARGIN.right, side - MARGIN.top - MARGIN.bottom];
    const [a, b] = (this.axes = axes);
    this.dim = reel.names.length;
    this.across = (u) => MARGIN.left + (width * (u - low[a])) / (high[a] - low[a]);
    this.up = (v) => MARGIN.top + (height * (high[b] - v)) / (high[b] - low[b]);

    pen.fillStyle = pen.strokeStyle = getComputedStyle(this.canvas).color;
    Object.assign(pen, { font: "12px system-ui, sans-serif", textAlign: "center" });
    const write = (text, k, along, away) => {
      pen.save();
      pen.translate(...(k ? [MARGIN.left - away + 8, along] : [along, side - MARGIN.bottom + away]));
      if (k) pen.rotate(-Math.PI / 2);
      pen.fillText(text, 0, 0);
      pen.restore();
    };
    axes.forEach((axis, k) => {
      const [centre, half, place] = [reel.centre[axis], reel.half[axis], k ? this.up : this.across];
      const ends = [low[axis], high[axis]].map((unit) => centre + half * unit);
      for (const { value, text } of ticks(...ends, k ? height : width)) {
        write(text, k, place((value - centre) / half), 16);
      }
      write(reel.names[axis].slice(0, 40), k, place((low[axis] + high[axis]) / 2), 34);
    });
    pen.globalAlpha = 0.35;
    pen.beginPath();
    pen.rect(MARGIN.left, MARGIN.top, width, height);
    pen.stroke();
    pen.clip();
    pen.beginPath();
    for (const line of a === 0 && b === 1 ? reel.outline : []) {
      line.forEach(([u, v], k) => pen[k ? "lineTo" : "moveTo"](this.across(u), this.up(v)));
    }
    pen.stroke();
    pen.globalAlpha = 0.07;
    pen.fill();
    this.ink = pen.strokeStyle;
  }

  /** Where one of a layer's points is on the canvas, at a frame or between two. */
  place({ points, count }, frame, point) {
    const [first, part] = [Math.floor(frame), frame % 1];
    const read = (axis) => {
      const at = (first * count + point) * this.dim + axis;
      return part ? points[at] + part * (points[at + count * this.dim] - points[at]) : points[at];
    };
    return [this.across(read(this.axes[0])), this.up(read(this.axes[1]))];
  }

  /** The index of the layer's point that is nearest to a pixel, when this `share` has passed. */
  nearest(layer, share, x, y) {
    const gaps = Array.from({ length: layer.count }, (_, point) => {
      const [across, up] = this.place(layer, share * (layer.frames - 1), point);
      return Math.hypot(across - x, up - y);
    });
    return gaps.indexOf(Math.min(...gaps));
  }

  /** One point's path so far, from a ring at its start to a disc where it is now. */
  follow(layer, now, point) {
    const { pen } = this;
    const mark = (frame, finish) => {
      pen.beginPath();
      pen.arc(...this.place(layer, frame, point), 4, 0, 2 * Math.PI);
      pen[finish]();
    };
    Object.assign(pen, { fillStyle: this.ink, strokeStyle: this.ink, lineWidth: 2, globalAlpha: 1 });
    pen.beginPath();
    for (let frame = 0; frame < now; frame++) pen.lineTo(...this.place(layer, frame, point));
    pen.lineTo(...this.place(layer, now, point));
    pen.stroke();
    mark(0, "stroke");
    mark(now, "fill");
  }

  /** Draw a layer when this `share` of its shot has passed. */
  draw(layer, share, glide, launched) {
    const [{ pen }, { frames, count, colour, style, length }] = [this, layer];
    const now = glide ? share * (frames - 1) : Math.min(Math.floor(share * frames), frames - 1);
    if (style === "launched") return launched.forEach((point) => this.follow(layer, now, point));
    const place = (frame, point) => this.place(layer, frame, point);
    const dots = (frame, size) => {
      for (let point = 0; point < count; point++) {
        const [x, y] = place(frame, point);
        pen.fillRect(x - size / 2, y - size / 2, size, size);
      }
    };
    Object.assign(pen, { fillStyle: colour, strokeStyle: colour, lineWidth: 1.1 });
    pen.globalAlpha = style === "heap" ? 0.5 : 0.75;
    if (style === "dots") return dots(now, count > 1000 ? 2.2 : 3.2);
    if (style === "heap") {
      for (let frame = 0; frame <= now; frame++) dots(frame, 2.6);
      return;
    }
    pen.beginPath();
    for (let point = 0; point < count; point++) {
      if (style === "lines") {
        pen[point % length ? "lineTo" : "moveTo"](...place(now, point));
        continue;
      }
      pen.moveTo(...place(now, point));
      for (let frame = Math.floor(now); frame >= Math.max(0, now - length); frame--) {
        pen.lineTo(...place(frame, point));
      }
    }
    pen.stroke();
    pen.globalAlpha = 1;
    if (style === "trails") dots(now, 5);
  }
}
