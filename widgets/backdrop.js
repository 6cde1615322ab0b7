// What lies behind the handle and changes rarely: a density, the grid and a sampler's draws.

import { clamp, html, isFinitePair, unpack } from "./dom.js";

// Density runs from the page's colour to a blue that every arrow stands out against.
const SHADES = {
  light: [[250, 251, 253], [208, 227, 245], [146, 190, 229], [88, 148, 206]],
  dark: [[18, 22, 29], [26, 50, 80], [36, 86, 134], [56, 126, 184]],
};
const INKS = {
  light: { grid: "#1d355730", draw: "#14213d80", divergent: "#d81b60", halo: "#ffffff" },
  dark: { grid: "#dbe9ff2b", draw: "#f1f5fb90", divergent: "#ff5c93", halo: "#12161d" },
};
const MOST_PIXELS = 720; // across the shading; the browser smooths it to any finer screen

/** In one dimension, the height of the axis that the handle slides along. */
export const BASELINE = -0.7;

/** Paint a panel's canvas. `warp(u, v)` places the base's grid in this panel. */
export function paint(canvas, { width, height, theme, line, density, warp, draws }) {
  const ratio = window.devicePixelRatio || 1;
  [canvas.width, canvas.height] = [Math.round(width * ratio), Math.round(height * ratio)];
  const pen = canvas.getContext("2d");
  pen.scale(canvas.width / width, canvas.height / height);
  const place = ([u, v]) => [((u + 1) / 2) * width, ((1 - v) / 2) * height];
  pen.fillStyle = `rgb(${SHADES[theme][0]})`;
  pen.fillRect(0, 0, width, height);
  if (density && line) paintCurve(pen, place, density, theme);
  else if (density) {
    pen.imageSmoothingQuality = "high";
    pen.drawImage(shade(density, Math.min(canvas.width, MOST_PIXELS), theme), 0, 0, width, height);
  }
  if (warp) paintGrid(pen, place, warp, line, theme);
  if (draws) paintDraws(pen, place, draws, line, theme);
}

function shade(mesh, size, theme) {
  if (mesh.shaded?.key === `${size} ${theme}`) return mesh.shaded.canvas;
  const [stops, image] = [SHADES[theme], new ImageData(size, size)];
  for (let row = 0, byte = 0; row < size; row++) {
    for (let column = 0; column < size; column++, byte += 4) {
      const level = mesh.at((2 * column + 1) / size - 1, 1 - (2 * row + 1) / size, 0, -40);
      // The square root of the density, so that tails and faint modes show.
      const along = Math.min(Math.exp(level / 2), 0.9999) * (stops.length - 1);
      const [low, high] = [stops[Math.floor(along)], stops[Math.floor(along) + 1]];
      for (let k = 0; k < 3; k++) image.data[byte + k] = low[k] + (along % 1) * (high[k] - low[k]);
      image.data[byte + 3] = 255;
    }
  }
  const canvas = html("canvas", { width: size, height: size });
  canvas.getContext("2d").putImageData(image, 0, 0);
  mesh.shaded = { key: `${size} ${theme}`, canvas };
  return canvas;
}

function paintCurve(pen, place, mesh, theme) {
  const us = Array.from({ length: 1201 }, (_, k) => k / 600 - 1);
  const heights = us.map((u) => Math.exp(mesh.at(u, -1, 0, -40)));
  const scale = (0.9 - BASELINE) / Math.max(...heights, 1e-9);
  pen.beginPath();
  pen.moveTo(...place([-1.1, BASELINE]));
  us.forEach((u, k) => pen.lineTo(...place([u, BASELINE + scale * heights[k]])));
  pen.lineTo(...place([1.1, BASELINE]));
  pen.closePath();
  [pen.fillStyle, pen.strokeStyle] = [1, 3].map((stop) => `rgb(${SHADES[theme][stop]})`);
  pen.lineWidth = 1.5;
  pen.fill();
  pen.stroke();
}

function paintGrid(pen, place, warp, line, theme) {
  const EDGE = 6 / 7; // lines every half a standard deviation, out to three
  const trace = (points) => {
    let down = false;
    for (const point of points) {
      const visible = isFinitePair(point);
      if (visible) pen[down ? "lineTo" : "moveTo"](...place(point.map((u) => clamp(u, -50, 50))));
      down = visible;
    }
  };
  const along = Array.from({ length: 385 }, (_, k) => EDGE * (k / 192 - 1));
  pen.beginPath();
  for (let k = -6; k <= 6; k++) {
    if (line) trace([BASELINE, 1].map((v) => [warp(k / 7, 0)[0], v]));
    else {
      trace(along.map((t) => warp(k / 7, t)));
      trace(along.map((t) => warp(t, k / 7)));
    }
  }
  Object.assign(pen, { strokeStyle: INKS[theme].grid, lineWidth: 0.8, lineJoin: "round" });
  pen.stroke();
}

function paintDraws(pen, place, { all, divergent }, line, theme) {
  const each = (bytes, mark) => {
    const units = unpack(Float32Array, bytes);
    for (let k = 0; k < units.length; k += 2) {
      const v = line ? -0.96 + 0.13 * ((k * 0.309017) % 1) : units[k + 1];
      mark(...place([units[k], v]));
    }
  };
  pen.fillStyle = INKS[theme].draw;
  each(all, (x, y) => {
    pen.beginPath();
    pen.arc(x, y, 1.2, 0, 2 * Math.PI);
    pen.fill();
  });
  pen.beginPath();
  each(divergent, (x, y) => {
    for (const side of [-3, 3]) {
      pen.moveTo(x - 3, y - side);
      pen.lineTo(x + 3, y + side);
    }
  });
  for (const [ink, lineWidth] of [["halo", 3.4], ["divergent", 1.6]]) {
    Object.assign(pen, { strokeStyle: INKS[theme][ink], lineWidth, lineCap: "round" });
    pen.stroke();
  }
}
