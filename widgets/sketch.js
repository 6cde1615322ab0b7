// A pad to draw on. Its ink is the opacity of its canvas, and goes to Python after each stroke.

import { html, say, unpack } from "./dom.js";
import { readPicture } from "./ink.js";

const PIXELS = 512; // across the canvas
const INK = [47, 127, 200];

// The pad before each change. It outlives a pad, so Undo brings back a drawing that a preset replaced.
const earlier = (globalThis.flowlibDrawings ??= []);

class Pad {
  constructor(model, host) {
    this.model = model;
    this.live = !("__MARIMO_STATIC__" in window);
    this.canvas = html("canvas", { width: PIXELS, height: PIXELS, role: "img", "aria-label": "Drawing pad" });
    this.pen = this.canvas.getContext("2d");
    this.pen.imageSmoothingQuality = "high";
    this.problem = html("div", { class: "fs-problem", role: "alert" });
    host.append(html("div", { class: "flowlib-sketch" }, this.canvas, html("div", {}, this.tools(), this.problem)));
    this.show(unpack(Uint8Array, model.get("_ink")));
    if (this.live) this.listen();
  }

  tools() {
    const button = (text, action) => {
      const element = html("button", { type: "button" }, text);
      element.addEventListener("click", action);
      return element;
    };
    this.width = html("input", { type: "range", min: 8, max: 64, value: 24 });
    this.eraser = html("input", { type: "checkbox" });
    const file = html("input", { type: "file", accept: "image/png,image/jpeg", hidden: "" });
    file.addEventListener("change", async () => {
      if (file.files.length) await this.open(file.files[0]);
      file.value = ""; // so that the same file can be chosen again
    });
    const [megabytes, megapixels] = this.model.get("_limits");
    const note = this.live
      ? `PNG or JPEG, up to ${megabytes} MB and ${megapixels} megapixels. Your browser reads the file, and sends only the ink.`
      : "Drawing needs a running kernel. Below is a recorded run on this picture.";
    const tools = html(
      "fieldset",
      { "aria-label": "Tools" },
      html("div", {}, button("Clear", () => (this.keep(), this.clear(), this.send())), button("Undo", () => this.undo())),
      html("label", {}, "Pen", this.width),
      html("label", {}, this.eraser, "Erase"),
      html("div", {}, button("Open a picture", () => file.click()), file),
      html("div", { class: "fs-note" }, note),
    );
    tools.disabled = !this.live;
    return tools;
  }

  listen() {
    const { canvas, pen } = this;
    const strokes = new Map(); // the last place of each pointer that is down
    const follow = (event) => {
      const box = canvas.getBoundingClientRect();
      const at = [event.clientX - box.left, event.clientY - box.top].map((p) => (p * PIXELS) / box.width);
      pen.save();
      Object.assign(pen, { lineWidth: this.width.value, lineCap: "round", strokeStyle: `rgb(${INK})` });
      if (this.eraser.checked) pen.globalCompositeOperation = "destination-out";
      pen.beginPath();
      pen.moveTo(...(strokes.get(event.pointerId) ?? at));
      pen.lineTo(at[0] + 0.01, at[1]); // a line of no length would leave no dot
      pen.stroke();
      pen.restore();
      strokes.set(event.pointerId, at);
    };
    canvas.style.touchAction = "none";
    canvas.addEventListener("pointerdown", (event) => {
      if (event.button !== 0) return;
      canvas.setPointerCapture(event.pointerId);
      this.keep();
      follow(event);
    });
    canvas.addEventListener("pointermove", (event) => strokes.has(event.pointerId) && follow(event));
    for (const name of ["pointerup", "pointercancel"]) {
      canvas.addEventListener(name, (event) => strokes.delete(event.pointerId) && this.send());
    }
  }

  async open(file) {
    try {
      const ink = await readPicture(file, this.model.get("_limits"));
      this.keep();
      this.place(ink);
      this.send();
    } catch (error) {
      say(this.problem, error.message);
    }
  }

  /** Show Python's ink, which is one byte for each pixel of a square. */
  show(levels) {
    const side = Math.sqrt(levels.length);
    const [small, image] = [html("canvas", { width: side, height: side }), new ImageData(side, side)];
    levels.forEach((level, k) => (image.data[4 * k + 3] = level));
    small.getContext("2d").putImageData(image, 0, 0);
    this.side = side;
    this.place(small);
  }

  /** Fill the pad with a canvas's opacity, in the middle and with its shape kept. */
  place(source) {
    const { pen } = this;
    const scale = PIXELS / Math.max(source.width, source.height);
    const [width, height] = [scale * source.width, scale * source.height];
    this.clear();
    pen.drawImage(source, (PIXELS - width) / 2, (PIXELS - height) / 2, width, height);
    pen.save();
    Object.assign(pen, { globalCompositeOperation: "source-in", fillStyle: `rgb(${INK})` });
    pen.fillRect(0, 0, PIXELS, PIXELS);
    pen.restore();
  }

  clear() {
    this.pen.clearRect(0, 0, PIXELS, PIXELS);
  }

  keep() {
    earlier.push(this.pen.getImageData(0, 0, PIXELS, PIXELS));
    earlier.splice(0, earlier.length - 20);
  }

  undo() {
    if (!earlier.length) return;
    this.pen.putImageData(earlier.pop(), 0, 0);
    this.send();
  }

  /** Give Python the mean opacity of each block of the canvas. */
  send() {
    const { data } = this.pen.getImageData(0, 0, PIXELS, PIXELS);
    const [block, totals] = [PIXELS / this.side, new Float32Array(this.side ** 2)];
    for (let k = 0; k < PIXELS ** 2; k++) {
      const [row, column] = [Math.floor(k / PIXELS / block), Math.floor((k % PIXELS) / block)];
      totals[row * this.side + column] += data[4 * k + 3] / block ** 2;
    }
    say(this.problem, "");
    this.canvas.dispatchEvent(new Event("flowlib-change", { bubbles: true, composed: true }));
    this.model.set("_ink", new DataView(Uint8Array.from(totals, Math.round).buffer));
    this.model.save_changes();
  }
}

export default {
  render({ model, el }) {
    const pad = new Pad(model, el);
    return () => pad.keep();
  },
};
