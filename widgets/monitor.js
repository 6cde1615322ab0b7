// A running cell's progress line, and its draws so far.

import { html, say, unpack } from "./dom.js";

const SIDE = 512; // pixels of a picture's canvas, which is shown at half that

function paint(canvas, bytes) {
  const [pen, points] = [canvas.getContext("2d"), unpack(Int8Array, bytes)];
  pen.clearRect(0, 0, SIDE, SIDE);
  pen.fillStyle = "#3f8fd0b0";
  for (let k = 0; k < points.length; k += 2) {
    if (Math.abs(points[k]) === 127 || Math.abs(points[k + 1]) === 127) continue; // out of frame
    pen.fillRect(SIDE / 2 + 2 * points[k] - 2, SIDE / 2 - 2 * points[k + 1] - 2, 4, 4);
  }
}

export default {
  render({ model, el }) {
    const [status, pictures] = [html("span", { role: "status" }), html("div", { class: "fm-pictures" })];
    const button = html("button", { type: "button" });
    button.addEventListener("click", () => model.send("pressed"));
    el.append(html("div", { class: "flowlib-monitor" }, html("div", {}, button, status), pictures));

    const write = () => {
      const stopped = model.get("stopped");
      say(button, stopped ? "Run again" : "Stop");
      say(status, stopped ? "Stopped." : model.get("_status") || "Training");
    };
    const draw = () =>
      model.get("_pictures").forEach(({ step, points }, k) => {
        const canvas = () => html("canvas", { width: SIDE, height: SIDE, role: "img", "aria-label": "Draws" });
        const figure = pictures.children[k] ?? pictures.appendChild(html("figure", {}, canvas(), html("figcaption")));
        paint(figure.firstChild, points);
        say(figure.lastChild, `Draws after ${step.toLocaleString("en")} steps`);
      });
    const changes = { "change:_status": write, "change:stopped": write, "change:_pictures": draw };
    for (const [event, call] of Object.entries(changes)) (model.on(event, call), call());
    return () => Object.entries(changes).forEach(([event, call]) => model.off(event, call));
  },
};
