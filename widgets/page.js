// What a lesson's page does for itself, with no wait for Python.

/** Put a choice in the address. The entry in the history is replaced, so Back leaves the page. */
function remember(name, choice) {
  const address = new URL(location.href);
  address.searchParams.delete(name);
  for (const label of [choice].flat()) address.searchParams.append(name, label);
  if (Array.isArray(choice) && !choice.length) address.searchParams.set(name, "");
  history.replaceState(history.state, "", address);
}

/** Dim the outputs of some cells, until `clear` is called. */
function dimmer() {
  const style = document.head.appendChild(document.createElement("style"));
  return {
    dim: (cells) => style.append(...cells.map((id) => `#output-${CSS.escape(id)}{--flowlib-stale:1}`)),
    clear: () => style.replaceChildren(),
    close: () => style.remove(),
  };
}

export default {
  render({ model }) {
    const style = document.head.appendChild(document.createElement("style"));
    style.textContent = model.get("_style");
    const [stale, waiting] = [dimmer(), dimmer()]; // by the browser's own account, and by Python's
    const listening = new AbortController();
    const listen = (target, event, call) => target.addEventListener(event, call, listening);

    const changed = (element) => {
      const control = element.closest("marimo-ui-element")?.getAttribute("object-id");
      const isElsewhere = (id) => !document.getElementById(`output-${id}`)?.contains(element);
      stale.dim((model.get("_dependants")[control] ?? []).filter(isElsewhere));
    };
    listen(document, "flowlib-change", ({ target }) => changed(target));
    listen(document, "marimo-value-input", ({ detail: { element, value } }) => {
      if (element.localName === "marimo-anywidget") return; // it reports Python's changes too
      changed(element);
      const name = element.dataset.label?.match(/data-choice=\\?["']([\w.~%-]+)/)?.[1];
      const steps = JSON.parse(element.dataset.steps ?? "[]"); // a slider reports a position
      if (name) remember(decodeURIComponent(name), steps.length ? String(steps[value]) : value);
    });
    // A page that Back brings out of the browser's memory has lost its session.
    listen(window, "pageshow", ({ persisted }) => persisted && location.reload());

    const choose = () => {
      const { name, choice } = model.get("_chosen_here");
      if (name) remember(name, choice);
    };
    const report = () => {
      waiting.clear();
      waiting.dim(model.get("waiting"));
      document.body.dataset.flowlib = model.get("waiting").length ? "working" : "done";
    };
    const changes = { _chosen_here: choose, _heard: stale.clear, waiting: report };
    for (const [name, call] of Object.entries(changes)) (model.on(`change:${name}`, call), call());
    const answer = () => model.send("here"); // not on a timer, which a hidden tab would slow down
    model.on("msg:custom", answer);
    answer();
    return () => {
      listening.abort();
      model.off("msg:custom", answer);
      for (const [name, call] of Object.entries(changes)) model.off(`change:${name}`, call);
      stale.close();
      waiting.close();
      style.remove();
    };
  },
};
