// Start marimo: from its files on a web server, or from their packed copy on disk.
(({ folder, entry, styles }) => {
  const add = (tag, properties) =>
    document.head.appendChild(Object.assign(document.createElement(tag), properties));
  if (location.protocol === "file:") {
    Object.assign(add("script", { src: `${folder}/from_disk.js` }).dataset, { entry, styles });
    return;
  }
  for (const name of styles.split(" ")) {
    add("link", { rel: "stylesheet", href: `${folder}/assets/${name}` });
  }
  // Components copy the style sheets as they find them, so those must have arrived.
  const src = `${folder}/assets/${entry}`;
  addEventListener("load", () => add("script", { type: "module", src }));
})(document.currentScript.dataset);
