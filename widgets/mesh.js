// Interpolating what mesh.py sampled: the backdrops, and readings when Python cannot answer.

import { clamp, unpack } from "./dom.js";

// The columns of the base panel's mesh.
const [LOG_PULLBACK, IMAGE, LOG_DET, SCORE] = [0, 1, 3, 4];
const TEAR = 0.025; // in a panel that is 2 wide
const FINE = 8; // lattice steps, about a pixel: only a cell beside a tear is split so far

/** Rows of values on quadtrees over [−1, 1]². A mesh of one dimension has only v = −1. */
export class Mesh {
  constructor({ cells, side, top, nodes, values }, line) {
    Object.assign(this, { cells, side, top, line });
    this.nodes = unpack(Uint16Array, nodes);
    this.values = unpack(Float32Array, values);
    this.count = this.nodes.length / 2;
    this.width = this.values.length / this.count;
    const rows = new Map();
    for (let row = 0; row < this.count; row++) {
      rows.set(this.nodes[2 * row] * 65536 + this.nodes[2 * row + 1], row * this.width);
    }
    const grow = (i, j, size) => {
      const row = (a, b) => rows.get((i + a * size) * 65536 + j + b * size);
      const inner = [row(0.5, 0.5), row(0.5, 0), row(0, 0.5), row(1, 0.5), row(0.5, 1)];
      const corners = [row(0, 0), row(1, 0), row(0, 1), row(1, 1)];
      if (size === 1 || inner.includes(undefined)) return { i, j, size, corners };
      const half = size / 2;
      const quarters = [0, 1, 2, 3].map((k) => grow(i + (k & 1) * half, j + (k >> 1) * half, half));
      for (const quarter of quarters) quarter.siblings = quarters;
      return { i, j, size, corners, quarters };
    };
    const size = side / cells;
    this.roots = Array.from({ length: line ? cells : cells * cells }, (_, k) =>
      grow((k % cells) * size, Math.floor(k / cells) * size, size),
    );
  }

  /** One column at (u, v). Values below `floor`, and NaN, count as `floor` if one is given. */
  at(u, v, column, floor) {
    const [i, j] = [this.lattice(u), this.line ? 0 : this.lattice(v)];
    const cell = this.leaf(i, j);
    const [s, t] = [(i - cell.i) / cell.size, (j - cell.j) / cell.size];
    let total = 0;
    for (let k = 0; k < 4; k++) {
      const weight = (k & 1 ? s : 1 - s) * (k & 2 ? t : 1 - t);
      const value = this.values[cell.corners[k] + column];
      if (weight) total += weight * (floor === undefined || value > floor ? value : floor);
    }
    return total;
  }

  /** The gradient of one column, by central differences as wide as the cell there. */
  slope(u, v, column) {
    const step = this.leaf(this.lattice(u), this.line ? 0 : this.lattice(v)).size / this.side;
    const ends = (centre) => [centre - step, centre + step].map((end) => clamp(end, -1, 1));
    const [[left, right], [down, up]] = [ends(clamp(u, -1, 1)), ends(clamp(v, -1, 1))];
    return [
      (this.at(right, v, column) - this.at(left, v, column)) / (right - left),
      (this.at(u, up, column) - this.at(u, down, column)) / (up - down),
    ];
  }

  /** Where the flow takes a position in the base panel, as a position in the target's. */
  image(u, v) {
    return [this.at(u, v, IMAGE), this.at(u, v, IMAGE + 1)];
  }

  /**
   * (u, v) itself, or the nearest node if the flow tears within its cell, as between far modes.
   * Interpolating across a tear would give an x that the flow almost never takes.
   */
  trusted(u, v) {
    const [i, j] = [this.lattice(u), this.line ? 0 : this.lattice(v)];
    const cell = this.leaf(i, j);
    const unit = (steps) => (2 * steps) / this.side - 1;
    const torn = [IMAGE, IMAGE + 1].some((column) => {
      const read = ({ corners }) => corners.map((row) => this.values[row + column]);
      const patch = cell.siblings.map(read); // a straight patch has equal steps along each line
      const bends = [[0, 1, 1], [2, 3, 1], [0, 2, 2], [1, 3, 2]].flatMap(([a, b, step]) =>
        [0, 3 - step].map((k) => patch[a][k] - 2 * patch[b][k] + patch[b][k + step]),
      );
      return bends.some((bend) => Math.abs(bend) > TEAR);
    });
    if (!torn && cell.size > FINE) return [u, v];
    // Just inside the cell, since a larger neighbour does not have that node.
    const nearest = (at, low) => unit(low + (at - low < cell.size / 2 ? 1e-7 : cell.size - 1e-7));
    return [nearest(i, cell.i), this.line ? 0 : nearest(j, cell.j)];
  }

  /** The position whose image is nearest to (u, v): the best node, then Newton's method. */
  preimage(u, v) {
    let [least, best] = [Infinity, [0, 0]];
    for (let row = 0; row < this.count; row++) {
      const start = row * this.width + IMAGE;
      const gap = Math.hypot(this.values[start] - u, this.values[start + 1] - v);
      if (gap >= least || Number.isNaN(gap)) continue;
      least = gap;
      best = [0, 1].map((k) => (2 * this.nodes[2 * row + k]) / this.side - 1);
    }
    for (let attempt = 0, damping = 1; attempt < 40 && least > 1e-5; attempt++) {
      const [x, y] = this.image(...best);
      const [a, b] = this.slope(...best, IMAGE);
      const [c, d] = this.line ? [0, 1] : this.slope(...best, IMAGE + 1);
      const step = [d * (x - u) - b * (y - v), a * (y - v) - c * (x - u)];
      const trial = best.map((at, k) => clamp(at - (damping * step[k]) / (a * d - b * c), -1, 1));
      if (trial.some(Number.isNaN)) break;
      const [p, q] = this.image(...trial);
      const gap = Math.hypot(p - u, q - v);
      if (gap < least) [least, best, damping] = [gap, trial, 1];
      else damping /= 2;
    }
    return this.line ? [best[0], 0] : best;
  }

  lattice(unit) {
    return clamp(((unit + 1) / 2) * this.side, 0, this.side - 1e-6);
  }

  leaf(i, j) {
    const size = this.side / this.cells;
    let cell = this.roots[Math.floor(j / size) * this.cells + Math.floor(i / size)];
    while (cell.quarters) {
      const half = cell.size / 2;
      cell = cell.quarters[(i >= cell.i + half ? 1 : 0) + (j >= cell.j + half ? 2 : 0)];
    }
    return cell;
  }
}

/** A reading like Python's, for a point `at` in the space "z" or "x", from the mesh alone. */
export function interpolate(scene, mesh, space, at) {
  const [reach, { centre, half }] = [scene.z.half[0], scene.x];
  const [u, v] =
    space === "z"
      ? mesh.trusted(...at.map((z) => clamp(z / reach, -1, 1)))
      : mesh.preimage(...at.map((x, k) => (x - centre[k]) / half[k]));
  const gradient = (column) => mesh.slope(u, v, column).map((slope) => slope / reach);
  const [image, logDet, volume] = [mesh.image(u, v), mesh.at(u, v, LOG_DET), gradient(LOG_DET)];
  return {
    z: [u * reach, v * reach],
    x: image.map((unit, k) => centre[k] + half[k] * unit),
    logDensity: mesh.at(u, v, LOG_PULLBACK) + mesh.top - logDet,
    logDet,
    score: [mesh.at(u, v, SCORE), mesh.at(u, v, SCORE + 1)],
    pulled: gradient(LOG_PULLBACK).map((total, k) => total - volume[k]),
    volume,
    jacobian: [0, 1].map((k) => gradient(IMAGE + k).map((slope) => slope * half[k])),
    path: scene.paths && pathThroughTime(scene.paths, u, v, image),
  };
}

function pathThroughTime({ side, values }, u, v, end) {
  const paths = unpack(Float32Array, values);
  const times = paths.length / (2 * side * side);
  const [i, j] = [u, v].map((unit) => Math.min(((unit + 1) / 2) * (side - 1), side - 1.000001));
  const at = (time, axis) =>
    [0, 1, 2, 3].reduce((total, k) => {
      const weight = (k & 1 ? i % 1 : 1 - (i % 1)) * (k & 2 ? j % 1 : 1 - (j % 1));
      const node = (Math.floor(j) + (k >> 1)) * side + Math.floor(i) + (k & 1);
      return total + weight * paths[2 * (node * times + time) + axis];
    }, 0);
  // Paths are sampled more coarsely than their ends, and part late, so the late stretch is bent.
  const miss = end.map((unit, axis) => unit - at(times - 1, axis));
  return Array.from({ length: times }, (_, time) =>
    [0, 1].map((axis) => at(time, axis) + miss[axis] * (time / (times - 1)) ** 2),
  );
}
