// A reading when Python cannot be asked: always the exact one at the nearest point that is stored.
// Between two points the forces can swing right round, so nothing is interpolated.

import { clamp, unpack } from "./dom.js";

// The columns of a row, as scene.py lays them out. Only an export's rows have the last three.
const [AT_X, LOG_DET, AT_Z, LOG_DENSITY, SCORE] = [1, 3, 4, 6, 7];
const [PULLED, VOLUME, JACOBIAN, COLUMNS] = [9, 11, 13, 17];

export class Readings {
  /** An export has an even grid of readings over each panel. A live page has only the `mesh`. */
  constructor(scene, mesh) {
    Object.assign(this, { scene, mesh });
    const grid = (space) => scene.stored?.[space] && unpack(Float32Array, scene.stored[space]);
    this.grids = { z: grid("z"), x: grid("x") };
    this.paths = scene.paths && { ...scene.paths, values: unpack(Float32Array, scene.paths.values) };
  }

  /** A reading like Python's, for a point `at` in the space "z" or "x". */
  near(space, at) {
    const { scene } = this;
    const row = Array.from(this.row(space, ...at.map((value, k) => (value - scene[space].centre[k]) / scene[space].half[k])));
    const pair = (column) => (column < row.length ? row.slice(column, column + 2) : null);
    const [z, image] = [pair(AT_Z), pair(AT_X)];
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
      path: this.paths && pathThroughTime(this.paths, u, v, image),
    };
  }

  row(space, u, v) {
    const grid = this.grids[space];
    if (grid) {
      const { side } = this.scene.stored;
      const [i, j] = [u, this.mesh.line ? -1 : v].map((unit) => Math.round(((clamp(unit, -1, 1) + 1) / 2) * (side - 1)));
      const row = grid.subarray((j * side + i) * COLUMNS, (j * side + i + 1) * COLUMNS);
      if (space === "z" || Number.isFinite(row[AT_Z])) return row; // if the flow could be undone
    }
    if (space === "z") return this.mesh.corner(u, v);
    return this.grids.z ? nearestImage(this.grids.z, COLUMNS, u, v) : nearestImage(this.mesh.values, this.mesh.width, u, v);
  }
}

/** The row whose x is nearest to (u, v). */
function nearestImage(values, width, u, v) {
  let [least, best] = [Infinity, 0];
  for (let start = 0; start < values.length; start += width) {
    const gap = (values[start + AT_X] - u) ** 2 + (values[start + AT_X + 1] - v) ** 2;
    if (gap < least) [least, best] = [gap, start];
  }
  return values.subarray(best, best + width);
}

function pathThroughTime({ side, values: paths }, u, v, end) {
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
