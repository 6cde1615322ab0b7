// Start marimo: from its files on a web server, or from their packed copy on disk.
(({ folder, entry, styles }) => {
  const add = (tag, properties) =>
    document.head.appendChild(Object.assign(document.createElement(tag), properties));
  // A control that needs a kernel takes neither clicks nor keys. page.css says why.
  const fixed = `marimo-ui-element > :is(
    marimo-button, marimo-checkbox, marimo-date, marimo-date-range, marimo-datetime,
    marimo-dropdown, marimo-file, marimo-form, marimo-matrix, marimo-multiselect, marimo-number,
    marimo-radio, marimo-range-slider, marimo-slider, marimo-switch, marimo-text, marimo-text-area
  ):not([inert])`;
  // The heading that an anchor names is drawn only after the browser has looked for it.
  let [anchor] = new URLSearchParams(location.hash.slice(1)).keys(); // decoded, whatever it holds
  for (const event of ["wheel", "pointerdown", "keydown"]) addEventListener(event, () => (anchor = ""));
  const toAnchor = () => anchor && document.getElementById(anchor)?.scrollIntoView();
  const growing = new ResizeObserver(toAnchor); // as pictures and widgets above it take their room
  new MutationObserver(() => {
    if (anchor) for (const output of document.querySelectorAll("[id^=output-]")) growing.observe(output);
    for (const control of document.querySelectorAll(fixed)) control.inert = true;
  }).observe(document.documentElement, { childList: true, subtree: true });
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
