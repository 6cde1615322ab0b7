// The gradient viewer: where the point is, what is known about it, and who is told.

import { ARROWS, Launcher, Readout, Toolbar } from "./controls.js";
import { html, say, watchTheme } from "./dom.js";
import { Link } from "./link.js";
import { Mesh } from "./mesh.js";
import { Panel } from "./panel.js";
import { Readings } from "./readings.js";

const NOTES = {
  live: "Drag either panel. Arrow lengths are logarithmic. J maps the circle to the ellipse.",
  busy: "Python is busy. Until it answers, these values are those of a point nearby, and z has no arrows.",
  gone: "The server has gone, so these values are those of a point nearby. Start it again, and reload.",
  exported: "Drag either panel. With no kernel, the point moves to the nearest one whose exact values were saved. Arrow lengths are logarithmic.",
};

// What the reader had set in each named viewer, for the next one of that name on this page.
const remembered = (globalThis.flowlibViewers ??= new Map());

class Viewer {
  constructor(model, host) {
    this.model = model;
    this.live = !("__MARIMO_STATIC__" in window);
    this.trajectories = {};
    this.link = new Link(model, {
      answered: (topic, reply) => this.answered(topic, reply),
      stalled: () => (this.link.owes("move") ? this.estimate() : this.report()),
    });
    const panel = (space, title, ...arrows) =>
      new Panel(space, title, Object.fromEntries(arrows.map((a) => [a, ARROWS[a].label])), {
        moved: (at) => this.drag(space, at),
        released: () => this.settle(),
      });
    this.panels = {
      z: panel("z", "Base, z", "pulled", "volume", "sum"),
      x: panel("x", "Target, x = Φ(z)", "score"),
    };
    this.toolbar = new Toolbar({
      chose: (k, axis) => this.choose(k, axis),
      toggled: () => (this.memorise(), this.paint()),
    });
    this.readout = new Readout();
    this.launcher = new Launcher(this.live, () => this.launch());
    this.note = html("div", { class: "fv-note" });
    this.problem = html("div", { class: "fv-problem", role: "alert" });
    this.root = html(
      "div",
      { class: "flowlib-viewer", role: "group", "aria-label": "Gradient viewer" },
      this.toolbar.element,
      html("div", { class: "fv-panels" }, this.panels.z.element, this.panels.x.element),
      this.note,
      html("div", { class: "fv-below" }, this.readout.element, this.launcher.element),
      this.problem,
    );
    host.append(this.root);
    const unanswered = this.recall();
    this.load();
    if (unanswered && this.mesh) this.drag(unanswered.space, unanswered.at);
    this.watch(host);
  }

  /** Take over from the last viewer with this name, and return any drag that it had no answer to. */
  recall() {
    const name = this.model.get("_remember");
    this.name = name && JSON.stringify([name, this.model.get("_drawn").names]);
    const last = remembered.get(this.name);
    if (!last) return;
    this.launcher.state = last.launcher;
    for (const [layer, shown] of last.layers) this.toolbar.boxes[layer].checked = shown;
    this.save("coordinates", last.coordinates);
    this.save("point", last.point);
    return last.unanswered;
  }

  memorise() {
    if (!this.name) return;
    remembered.set(this.name, {
      point: this.model.get("point"),
      coordinates: this.model.get("coordinates"),
      unanswered: this.dragged && this.wanted,
      launcher: this.launcher.state,
      layers: Object.entries(this.toolbar.boxes).map(([layer, box]) => [layer, box.checked]),
    });
  }

  watch(host) {
    // marimo's editor would show a tall output in a box that scrolls.
    host.getRootNode().host?.closest(".output-area")?.style.setProperty("max-height", "none");
    const changes = {
      "change:_drawn": () => this.load(),
      "change:_backdrop": () => (this.loadBackdrop(), this.paint()),
      "change:point": () => this.saving || this.dragged || this.goToPoint(),
    };
    for (const [event, call] of Object.entries(changes)) this.model.on(event, call);
    const resized = new ResizeObserver(() => this.paint());
    resized.observe(this.panels.z.plot);
    const stopTheme = watchTheme(host, (dark) => {
      this.root.dataset.theme = dark ? "dark" : "light";
      this.paint();
    });
    this.close = () => {
      for (const [event, call] of Object.entries(changes)) this.model.off(event, call);
      resized.disconnect();
      stopTheme();
      this.link.close();
    };
  }

  load() {
    this.scene = this.model.get("_drawn");
    this.line = this.scene.names.length === 1;
    this.root.classList.toggle("fv-line", this.line);
    this.root.classList.toggle("fv-broken", !this.scene.mesh);
    this.mesh = this.scene.mesh && new Mesh(this.scene.mesh, this.line);
    this.readings = this.mesh && new Readings(this.scene, this.mesh);
    this.toolbar.setScene(this.scene, this.model.get("coordinates"), this.live);
    [this.reading, this.trajectories] = [null, {}];
    this.loadBackdrop();
    this.paint();
    // A scene can arrive in the middle of a drag, or before its answer. The drag is the newer.
    if (this.dragged && this.mesh) this.move(this.wanted.space, this.wanted.at);
    else this.goToPoint();
    this.report();
  }

  loadBackdrop() {
    const backdrop = this.model.get("_backdrop");
    this.backdrop = backdrop.nodes && new Mesh(backdrop, this.line);
  }

  /** Show the point that Python holds. */
  goToPoint() {
    if (!this.mesh) return;
    const [point, axes] = [this.model.get("point"), this.scene.z.axes];
    this.dragged = false;
    for (const panel of Object.values(this.panels)) panel.aim = null;
    if (this.reading) this.reading.point = point;
    this.move("z", [0, 1].map((k) => point[axes[k]] ?? 0));
    this.launch();
  }

  drag(space, at) {
    this.dragged = true;
    this.root.classList.add("fv-moving");
    this.move(space, at);
    this.memorise();
  }

  move(space, at) {
    this.wanted = { space, at };
    if (this.live) this.link.ask("move", { kind: space, at, near: this.whole() });
    if (!this.live || !this.reading || this.link.overdue) return this.estimate();
    this.panels[space].setHandle(at); // at once; the rest is drawn with the answer
    this.report();
  }

  /** Every coordinate of the point. A drag in x can change those that are not on show. */
  whole(z = this.reading?.z) {
    const point = [...(this.reading?.point ?? this.model.get("point"))];
    if (z?.every(Number.isFinite)) this.scene.z.axes.forEach((axis, k) => (point[axis] = z[k]));
    return point.every(Number.isFinite) ? point : this.model.get("point");
  }

  estimate() {
    if (!this.mesh) return;
    this.take(this.readings.near(this.wanted.space, this.wanted.at), false);
    this.draw();
  }

  take(reading, exact) {
    const sum = reading.pulled?.map((force, k) => force + reading.volume[k]);
    this.reading = { ...reading, sum, exact };
    this.readout.show(this.reading, this.scene);
  }

  answered(topic, reply) {
    if (reply.error || topic === "move") this.error = reply.error;
    if (!this.mesh) return;
    if (topic === "move" && !reply.error) this.take(reply, true);
    if (topic === "hmc" && this.launcher.settings) {
      this.trajectories = reply.error ? {} : reply;
      this.drawTrajectories();
    }
    this.draw();
    this.settle();
  }

  /** Once a drag has ended and been answered, tell Python where the point is. */
  settle() {
    if (!this.dragged || this.panels.z.held || this.panels.x.held || this.link.owes("move")) return;
    this.dragged = false;
    this.draw();
    const z = this.error && this.wanted.space === "z" ? this.wanted.at : this.reading.z;
    if (!this.live || !z.every(Number.isFinite)) return;
    this.save("point", this.whole(z));
    this.launch();
  }

  choose(k, axis) {
    const axes = [...this.model.get("coordinates")]; // the scene may be of an earlier choice
    axes[k] = axis;
    this.save("coordinates", axes);
    this.toolbar.setChosen(axes);
  }

  save(name, value) {
    this.saving = true;
    this.model.set(name, value);
    this.saving = false;
    this.model.save_changes();
    this.memorise();
  }

  launch() {
    const { settings } = this.launcher;
    this.memorise();
    if (settings && this.mesh) {
      this.root.classList.add("fv-moving"); // the trajectories on show are out of date
      const at = this.wanted.space === "z" ? this.wanted.at : this.reading.z;
      this.link.ask("hmc", { kind: "hmc", at, near: this.whole(), ...settings });
    } else {
      this.trajectories = {};
      this.drawTrajectories();
    }
  }

  paint() {
    const [theme, grid] = [this.root.dataset.theme ?? "light", this.toolbar.shows("grid")];
    const layers = {
      z: { name: "pullback", density: this.mesh, warp: (u, v) => [u, v] },
      x: { name: "density", density: this.backdrop, warp: (u, v) => this.mesh.image(u, v) },
    };
    for (const [space, { name, density, warp }] of Object.entries(layers)) {
      const subtitle = this.scene.names.length > 2 ? `a slice of the ${name}` : `the ${name}`;
      this.panels[space].setScene(this.scene[space], subtitle, {
        theme,
        density,
        line: this.line,
        warp: grid && this.mesh && warp,
        draws: this.toolbar.shows("draws") && this.scene.draws?.[space],
      });
    }
    this.drawTrajectories();
    if (this.reading) this.draw();
  }

  draw() {
    const { reading, panels, wanted } = this;
    // An answer to an earlier move may not pull the handle back.
    const leads = panels[wanted.space].held || this.link.owes("move") || this.error;
    for (const [space, panel] of Object.entries(panels)) {
      panel.setHandle(leads && space === wanted.space ? wanted.at : reading[space]);
      panel.setArrows(this.error ? {} : reading);
    }
    panels.z.setLocal([[1, 0], [0, 1]]);
    panels.x.setLocal(reading.jacobian ?? [[0, 0], [0, 0]], this.toolbar.shows("time") && reading.path);
    this.report();
  }

  drawTrajectories() {
    if (!this.dragged && !this.link.owes("hmc")) this.root.classList.remove("fv-moving");
    for (const panel of Object.values(this.panels)) panel.setTrajectories(this.trajectories);
    this.launcher.show(this.trajectories);
  }

  report() {
    const { reading, link } = this;
    const error = this.scene.error ?? this.error;
    let state = reading?.exact ? "exact" : "stored";
    if (link.owes("move") && !link.overdue) state = "waiting";
    this.root.dataset.state = error ? "error" : state;
    this.readout.element.classList.toggle("fv-stale", Boolean(error));
    const busy = reading?.exact ? "Waiting for Python…" : NOTES.busy;
    const waiting = document.querySelector("[data-connection-state]:not([data-connection-state=OPEN])") ? NOTES.gone : busy;
    say(this.note, !this.live ? NOTES.exported : link.overdue ? waiting : NOTES.live);
    say(this.problem, error ? `Python raised ${error}` : reading ? nonFinite(reading) : "");
  }
}

/** A sentence on the first value that is not finite, or nothing. */
function nonFinite(reading) {
  if (reading.logDensity === -Infinity) {
    return "The log density is not finite here: the target is zero, and gives HMC no gradient.";
  }
  const suspects = {
    "x = Φ(z)": [...reading.z, ...reading.x],
    "log |det J|": [reading.logDet],
    "The log density": [reading.logDensity],
    "A gradient": [...(reading.score ?? []), ...(reading.sum ?? [])],
  };
  const name = Object.keys(suspects).find((key) => !suspects[key].every(Number.isFinite));
  return name ? `${name} is not finite here. HMC would diverge at this point.` : "";
}

export default {
  render({ model, el }) {
    return new Viewer(model, el).close;
  },
};
