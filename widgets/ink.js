// Turning a picture file into ink. The browser decodes it, and turns it as its camera was held.

import { html } from "./dom.js";

const CLEAR = 0.02; // with more of its pixels clear than this, a picture's ink is its opacity
const FAINT = 0.3; // of the strongest ink; anything fainter is shadow, grain or compression
const LEAST_CONTRAST = 12; // of 255 levels
const DARK = 200; // the length of a colour, as (red, green, blue), below which gaps are mostly noise
const WORKING_SIDE = 512; // pixels; ink is told from paper at this size, so that thin lines count

/** A canvas whose opacity is a file's ink. Throws an error that names the cause and the remedy. */
export async function readPicture(file, [megabytes, megapixels]) {
  if (file.size > megabytes * 1e6) {
    const size = (file.size / 1e6).toFixed(1);
    throw new Error(`That file has ${size} MB, past the limit of ${megabytes} MB. Save a smaller copy.`);
  }
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error("That file is not a picture that this browser can read. Save it as PNG or JPEG.");
  });
  if (bitmap.width * bitmap.height > megapixels * 1e6) {
    const size = `${bitmap.width} × ${bitmap.height}`;
    throw new Error(`That picture is ${size}, past the limit of ${megapixels} megapixels. Save a smaller copy.`);
  }
  const scale = WORKING_SIDE / Math.max(bitmap.width, bitmap.height);
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const canvas = html("canvas", { width, height });
  const pen = canvas.getContext("2d", { willReadFrequently: true });
  pen.imageSmoothingQuality = "high";
  pen.drawImage(bitmap, 0, 0, width, height);
  const image = pen.getImageData(0, 0, width, height);
  inkOf(image).forEach((level, k) => (image.data[4 * k + 3] = 255 * level));
  pen.putImageData(image, 0, 0);
  return canvas;
}

/** Each pixel's ink, from 0 to 1. */
function inkOf({ data, width, height }) {
  const channel = (c) => Array.from({ length: width * height }, (_, k) => data[4 * k + c]);
  const opacity = channel(3);
  if (quantile(opacity, CLEAR) < 128) return normalised(opacity);
  const colours = [0, 1, 2].map(channel);
  const paper = colours.map((levels) => background(levels, width, height));
  const gaps = opacity.map((_, k) => {
    const [seen, behind] = [colours.map((levels) => levels[k]), paper.map((level) => level(k))];
    // Light scales the paper and the pencil alike, so a gap counts by its share of the brighter.
    const light = Math.max(Math.hypot(...seen), Math.hypot(...behind), DARK);
    return (255 * Math.hypot(...seen.map((level, c) => level - behind[c]))) / light;
  });
  return normalised(gaps);
}

/**
 * The paper's level at each pixel, from the medians of the picture's four corners. It varies
 * between them, as the light does across a photographed sheet.
 */
function background(levels, width, height) {
  const place = (k) => [(k % width) / width, Math.floor(k / width) / height];
  const rims = [[], [], [], []];
  levels.forEach((level, k) => {
    const [u, v] = place(k);
    if (Math.min(u, v, 1 - u, 1 - v) < 0.04) rims[(u > 0.5) + 2 * (v > 0.5)].push(level);
  });
  const whole = quantile(rims.flat(), 0.5);
  // A corner that is mostly ink says nothing of the paper.
  const [a, b, c, d] = rims.map((rim) => quantile(rim, 0.5)).map((own) => (Math.abs(own - whole) < 64 ? own : whole));
  return (k) => {
    const [u, v] = place(k).map((share) => (share - 0.125) / 0.75); // where those medians lie
    return (1 - v) * ((1 - u) * a + u * b) + v * ((1 - u) * c + u * d);
  };
}

function normalised(levels) {
  const strongest = quantile(levels, 0.9995);
  if (strongest < LEAST_CONTRAST) {
    throw new Error("That picture is blank. Choose one whose lines stand out from their background.");
  }
  return levels.map((level) => Math.min(Math.max((level / strongest - FAINT) / (1 - FAINT), 0), 1));
}

function quantile(values, share) {
  return Float32Array.from(values).sort()[Math.floor(share * (values.length - 1))];
}
