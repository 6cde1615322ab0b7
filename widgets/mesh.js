// Interpolating what mesh.py sampled: the backdrops, and readings when Python cannot answer.

import { clamp, unpack } from "./dom.js";

// The columns of a mesh of readings, as scene.py lays them out. Only an export has the last three.
const [IMAGE, LOG_DET, BASE, LOG_DENSITY, SCORE] = [1, 3, 4, 6, 7];
const [PULLED, VOLUME, JACOBIAN] = [9, 11, 13];
// The corners of a cell agree if they differ by less than this, and by this share of their size.
const AGREEMENT = 0.4;
const FORCES = [[SCORE], [PULLED], [VOLUME], [PULLED, VOLUME]];
const TEAR = 0.15; // between their images, in a panel that is 2 wide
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

  /** Where the flow takes a position in the base panel, as a position in the target's. */
  image(u, v) {
    return [this.at(u, v, IMAGE), this.at(u, v, IMAGE + 1)];
  }

  /**
   * Every column at (u, v). Across a tear, values in between would be ones that the flow never
   * takes, so it is those of the nearest node. So too where forces change too fast to follow, if the
   * reading `snaps`. Otherwise those forces are left out.
   */
  row(u, v, snaps) {
    const [i, j] = [this.lattice(u), this.line ? 0 : this.lattice(v)];
    const cell = this.leaf(i, j);
    const corners = cell.corners.map((start) => this.values.subarray(start, start + this.width));
    const nearest = corners[(i - cell.i > cell.size / 2) + 2 * (j - cell.j > cell.size / 2)];
    if (cell.size <= FINE || !agree(corners, () => TEAR, [IMAGE])) return nearest;
    const between = nearest.map((_, k) => this.at(u, v, k));
    const isSmooth = (columns) => agree(corners, (size) => AGREEMENT * (1 + size), columns);
    if (this.width <= PULLED || FORCES.every(isSmooth)) return between;
    return snaps ? nearest : between.subarray(0, SCORE);
  }

  /** Every column of the node whose image is nearest to (u, v). */
  nearest(u, v) {
    let [least, best] = [Infinity, 0];
    for (let start = 0; start < this.values.length; start += this.width) {
      const gap = (this.values[start + IMAGE] - u) ** 2 + (this.values[start + IMAGE + 1] - v) ** 2;
      if (gap < least) [least, best] = [gap, start];
    }
    return this.values.subarray(best, best + this.width);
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

/** Whether the sum of some vectors differs between corners by less than `allowed(its size)`. */
function agree(corners, allowed, columns) {
  const add = (row, k) => columns.reduce((total, column) => total + row[column + k], 0);
  const [first, ...others] = corners.map((row) => [add(row, 0), add(row, 1)]);
  const gap = Math.max(...others.map(([a, b]) => Math.hypot(a - first[0], b - first[1])));
  return gap < allowed(Math.hypot(...first));
}

/**
 * A reading like Python's, for a point `at` in the space "z" or "x", from the meshes alone.
 * The forces in z are null unless they were stored.
 */
export function interpolate(scene, meshes, space, at) {
  const units = at.map((value, k) => (value - scene[space].centre[k]) / scene[space].half[k]);
  const own = meshes[space];
  const row = Array.from(own.width > 1 ? own.row(...units, space === "x") : meshes.z.nearest(...units));
  const pair = (column) => (column < row.length ? row.slice(column, column + 2) : null);
  const [z, image] = [pair(BASE), pair(IMAGE)];
  const [u, v] = z.map((value) => clamp(value / scene.z.half[0], -1, 1));
  return {
    z,
    x: image.map((unit, k) => scene.x.centre[k] + scene.x.half[k] * unit),
    logDensity: row[LOG_DENSITY] + scene.level,
    logDet: row[LOG_DET],
    score: pair(SCORE),
    pulled: pair(PULLED),
    volume: pair(VOLUME),
    jacobian: pair(JACOBIAN) && [pair(JACOBIAN), pair(JACOBIAN + 2)],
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
