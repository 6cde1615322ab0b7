// A film's controls and its clock. Everything that it shows has come with it.

import { clamp, html, say, unpack, watchTheme } from "./dom.js";
import { Screen } from "./screen.js";

const STEPS = 1000; // of the scrubber
const CAMERA = 0.3; // the share of a shot in which the view moves to it from the one before

class Film {
  constructor(reel, host) {
    const read = (layer) => ({ ...layer, points: unpack(Float32Array, layer.points) });
    this.reel = reel;
    this.seconds = 0;
    this.shots = reel.shots.map((shot) => {
      const start = this.seconds;
      this.seconds += shot.seconds;
      return { ...shot, start, layers: shot.layers.map(read) };
    });
    // A film that will not play by itself shows its end, which says more than its start.
    this.isStill = reel.atEnd || matchMedia("(prefers-reduced-motion: reduce)").matches;
    this.time = this.isStill ? this.seconds : 0;
    this.launched = []; // the indices of the points that the reader has clicked on
    this.screens = reel.panels.map((title) => new Screen(title));
    this.screens.forEach((screen, panel) => this.allowLaunches(screen, panel));
    this.caption = html("div", { class: "ff-caption" });
    this.root = html(
      "div",
      { class: "flowlib-film", role: "group", "aria-label": "Film", "data-playing": false },
      this.coordinates(),
      html("div", { class: "ff-screens" }, ...this.screens.map(({ element }) => element)),
      this.transport(),
      this.chapters(),
      this.caption,
    );
    host.append(this.root);
    this.watch(host);
  }

  coordinates() {
    const { names } = this.reel;
    this.menus = ["Horizontal", "Vertical"].map((direction, value) => {
      const options = names.map((text, value) => html("option", { value }, text));
      const menu = html("select", { "aria-label": `${direction} axis` }, ...options);
      menu.addEventListener("change", () => this.draw());
      return Object.assign(menu, { value });
    });
    const [across, up] = this.menus;
    return !this.reel.axes && names.length > 2 && html("div", { class: "ff-row" }, "Show", across, "against", up);
  }

  /** A click follows the stored path that is nearest to it. After the end, it starts afresh. */
  allowLaunches(screen, panel) {
    const layer = this.shots[0].layers.find((own) => own.style === "launched" && own.panel === panel);
    if (!layer) return;
    screen.canvas.classList.add("ff-launches");
    screen.canvas.addEventListener("click", ({ offsetX, offsetY }) => {
      if (this.time >= this.seconds) this.time = 0;
      this.launched.push(screen.nearest(layer, this.time / this.seconds, offsetX, offsetY));
      this.play();
    });
  }

  transport() {
    this.button = html("button", { type: "button", class: "ff-play" }, this.time ? "Replay" : "Play");
    this.clear = html("button", { type: "button" }, "Clear paths");
    this.clear.addEventListener("click", () => ((this.launched = []), this.draw()));
    this.button.addEventListener("click", () => (this.request ? this.pause() : this.play()));
    this.scrubber = html("input", { type: "range", min: 0, max: STEPS, "aria-label": "Time" });
    this.scrubber.addEventListener("input", () => {
      this.time = (this.scrubber.value / STEPS) * this.seconds;
      this.pause();
      this.draw();
    });
    this.scrubber.addEventListener("keydown", (event) => event.stopPropagation());
    return html("div", { class: "ff-row" }, this.button, this.scrubber, this.clear);
  }

  chapters() {
    this.marks = this.shots.map(({ title, start }) => {
      const mark = html("button", { type: "button" }, title);
      mark.addEventListener("click", () => ((this.time = start), this.play()));
      return mark;
    });
    return this.shots.length > 1 && html("div", { class: "ff-row ff-chapters" }, ...this.marks);
  }

  /** It plays once when it comes into view, unless the reader has asked for less motion. */
  watch(host) {
    this.seen = new IntersectionObserver(([{ isIntersecting }]) => isIntersecting && this.play(), {
      threshold: 0.5,
    });
    if (!this.isStill) this.seen.observe(this.root);
    const resized = new ResizeObserver(() => this.draw());
    resized.observe(this.root);
    const stopTheme = watchTheme(host, () => this.draw());
    this.close = () => (this.pause(), resized.disconnect(), stopTheme());
  }

  play() {
    this.pause();
    if (this.time >= this.seconds) this.time = 0;
    let last;
    const step = (now) => {
      this.time = Math.min(this.time + (now - (last ?? now)) / 1000, this.seconds);
      last = now;
      this.draw();
      if (this.time < this.seconds) this.request = requestAnimationFrame(step);
      else this.pause();
    };
    this.request = requestAnimationFrame(step);
    this.root.dataset.playing = true;
    say(this.button, "Pause");
  }

  pause() {
    this.seen.disconnect();
    cancelAnimationFrame(this.request);
    this.request = null;
    this.root.dataset.playing = false;
    say(this.button, this.time < this.seconds ? "Play" : "Replay");
  }

  draw() {
    const index = this.shots.findLastIndex(({ start }) => start <= this.time);
    const [shot, before] = [this.shots[index], this.shots[Math.max(index - 1, 0)]];
    const share = clamp((this.time - shot.start) / shot.seconds, 0, 1);
    const left = (1 - Math.min(share / CAMERA, 1)) ** 3;
    const [low, high] = shot.window.map((ends, side) =>
      ends.map((end, axis) => end + left * (before.window[side][axis] - end)),
    );
    const axes = this.menus.map((menu) => Number(menu.value));
    this.screens.forEach((screen, k) => screen.begin(this.reel, this.reel.axes?.[k] ?? axes, low, high));
    for (const layer of shot.layers) {
      this.screens[layer.panel].draw(layer, share, shot.glide, this.launched);
    }
    this.clear.hidden = !this.launched.length;
    this.root.dataset.launched = this.launched.length;
    const { captions } = shot;
    say(this.caption, captions[Math.min(Math.floor(share * captions.length), captions.length - 1)]);
    this.marks.forEach((mark, k) => mark.setAttribute("aria-current", k === index));
    this.scrubber.value = Math.round((STEPS * this.time) / this.seconds);
  }
}

export default {
  render({ model, el }) {
    return new Film(model.get("_reel"), el).close;
  },
};
