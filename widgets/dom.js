// Building elements and writing numbers. Strings only ever become text nodes, never markup.

export function html(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function fill(element, attributes, children) {
  update(element, attributes);
  element.append(...children.filter(Boolean));
  return element;
}

// What changes in a drag is changed in place: new elements would need styling on every move.
export function update(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) {
    if (element.getAttribute(name) !== String(value)) element.setAttribute(name, value);
  }
}

export function say(element, text) {
  if (element.textContent === text) return;
  if (text && element.firstChild) element.firstChild.data = text;
  else element.textContent = text;
}

export const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

export const isFinitePair = (pair) => Number.isFinite(pair[0]) && Number.isFinite(pair[1]);

/** A number to four figures, or to as many decimals as tell apart steps of `resolution`. */
export function format(value, resolution) {
  if (Number.isNaN(value)) return "NaN";
  if (!Number.isFinite(value)) return value > 0 ? "∞" : "−∞";
  const size = Math.abs(value);
  const decimals = resolution ? -Math.floor(Math.log10(resolution) + 1e-9) : null;
  let text;
  if (decimals === null) {
    const plain = size === 0 || (size >= 1e-3 && size < 1e5);
    const shown = clamp(3 - Math.floor(Math.log10(size || 1)), 0, 4);
    text = plain ? value.toFixed(shown) : value.toExponential(2);
  } else if (size < resolution / 2) {
    text = "0";
  } else if (size >= 1e-3 && size < 1e6) {
    text = value.toFixed(clamp(decimals, 0, 15));
  } else {
    text = value.toExponential(clamp(Math.floor(Math.log10(size) + 1e-9) + decimals, 0, 15));
  }
  return text.replace("e+", "e").replaceAll("-", "−");
}

/** Bytes from Python as a typed array. They are copied, since they may not be aligned. */
export function unpack(Type, view) {
  return new Type(view.buffer.slice(view.byteOffset, view.byteOffset + view.byteLength));
}

/** Call `changed(dark)` now and whenever the page's theme changes. Returns a way to stop. */
export function watchTheme(element, changed) {
  // Every host names its themes differently, but all of them use light text on a dark page.
  const pixel = html("canvas").getContext("2d", { willReadFrequently: true });
  let last;
  const check = () => {
    pixel.clearRect(0, 0, 1, 1);
    pixel.fillStyle = getComputedStyle(element).color;
    pixel.fillRect(0, 0, 1, 1);
    const [red, green, blue] = pixel.getImageData(0, 0, 1, 1).data;
    const dark = red + green + blue > 420;
    if (dark !== last) changed((last = dark));
  };
  const later = () => [0, 400].forEach((delay) => setTimeout(check, delay)); // colours may fade
  const classes = new MutationObserver(later);
  for (const node of [document.documentElement, document.body]) {
    classes.observe(node, { attributes: true });
  }
  const attached = new ResizeObserver(check);
  attached.observe(element);
  const system = matchMedia("(prefers-color-scheme: dark)");
  system.addEventListener("change", later);
  check();
  return () => {
    classes.disconnect();
    attached.disconnect();
    system.removeEventListener("change", later);
  };
}

/** Round values between low and high whose labels fit along `pixels`. */
export function ticks(low, high, pixels) {
  const power = 10 ** Math.floor(Math.log10((high - low) / 8));
  const options = [1, 2, 5, 10, 20, 50].map((multiple) => {
    const [step, first] = [multiple * power, Math.ceil(low / (multiple * power))];
    const marks = Array.from({ length: Math.floor(high / step) - first + 1 }, (_, k) => {
      const value = (first + k) * step;
      return { value, text: format(value, step) };
    });
    const room = (pixels * step) / (high - low);
    return marks.every(({ text }) => room > 24 + 7 * text.length) && marks;
  });
  return options.find(Boolean) ?? [];
}
