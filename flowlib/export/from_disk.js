// Browsers refuse to load modules, or to read style sheets, for a page opened from disk. A plain
// script is allowed, so this one carries them all and hands them over from memory.

async function loadFromDisk(packed) {
  const { entry, styles } = document.currentScript.dataset;
  const assets = (globalThis.marimoAssetsUrl = new URL("assets/", document.currentScript.src).href);
  const zipped = await fetch(`data:application/gzip;base64,${packed}`);
  const files = await new Response(zipped.body.pipeThrough(new DecompressionStream("gzip"))).json();
  const names = (ending) => Object.keys(files).filter((name) => name.endsWith(ending));
  const add = (tag, properties) =>
    document.head.append(Object.assign(document.createElement(tag), properties));

  // The page's own sheets come last, in its order. marimo shares a sheet of this title with its
  // components, which would otherwise go unstyled.
  const linked = styles.split(" ");
  const sheets = [...names(".css").filter((name) => !linked.includes(name)), ...linked];
  const css = sheets.map((name) => files[name].replaceAll("url(./", `url(${assets}`)).join("\n");
  add("style", { title: "marimo-custom", textContent: css });

  const type = "text/javascript";
  const address = (name) => URL.createObjectURL(new Blob([files[name]], { type }));
  const imports = Object.fromEntries(names(".js").map((name) => [`marimo/${name}`, address(name)]));
  add("script", { type: "importmap", textContent: JSON.stringify({ imports }) });
  if (document.readyState === "loading") {
    await new Promise((ready) => document.addEventListener("DOMContentLoaded", ready));
  }
  add("script", { type: "module", src: imports[`marimo/${entry}`] });
}
