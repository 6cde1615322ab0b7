// Interpolating what mesh.py sampled, for the backdrops and the image of the grid.

import { clamp, unpack } from "./dom.js";

const IMAGE = 1; // the column of a row of the base's mesh at which Φ(z) begins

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

  /** Every column of the nearest corner of the cell that holds (u, v). */
  corner(u, v) {
    const [i, j] = [this.lattice(u), this.line ? 0 : this.lattice(v)];
    const cell = this.leaf(i, j);
    const start = cell.corners[(i - cell.i > cell.size / 2) + 2 * (j - cell.j > cell.size / 2)];
    return this.values.subarray(start, start + this.width);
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
