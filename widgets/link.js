// Asking Python. One request is in flight at a time, and of those waiting only the latest of each
// topic is kept, so a drag builds no backlog and its last position is always answered.

const PATIENCE = 400; // ms before the viewer stops waiting, and shows a stored reading
const RETRY = 5000; // ms before a request is taken for lost; it doubles each time

export class Link {
  /** `answered(topic, reply)` gets each reply, and `stalled()` is called when one is overdue. */
  constructor(model, { answered, stalled }) {
    Object.assign(this, { model, answered, stalled });
    this.name = Math.random().toString(36).slice(2); // several views may share one model
    this.sent = 0;
    this.waiting = new Map();
    this.flight = null;
    this.overdue = false;
    this.receive = this.receive.bind(this);
    model.on("msg:custom", this.receive);
  }

  ask(topic, request) {
    this.waiting.set(topic, request);
    this.next();
  }

  /** Whether a request on this topic is still to be answered. */
  owes(topic) {
    return this.waiting.has(topic) || this.flight?.topic === topic;
  }

  close() {
    this.model.off("msg:custom", this.receive);
    this.waiting.clear();
    this.land();
  }

  next() {
    if (this.flight || !this.waiting.size) return;
    const [[topic, request]] = this.waiting;
    this.waiting.delete(topic);
    const flight = (this.flight = { topic, id: `${this.name}-${++this.sent}` });
    const send = (wait) => {
      flight.retry = setTimeout(() => (this.stalled(), send(2 * wait)), wait);
      this.model.send({ id: flight.id, ...request });
    };
    flight.patience = setTimeout(() => {
      this.overdue = true;
      this.stalled();
    }, PATIENCE);
    send(RETRY);
  }

  land() {
    clearTimeout(this.flight?.retry);
    clearTimeout(this.flight?.patience);
    [this.flight, this.overdue] = [null, false];
  }

  receive({ id, ...reply }) {
    if (id === null) return this.answered("notice", reply);
    if (!this.flight || id !== this.flight.id) return;
    const { topic } = this.flight;
    this.land();
    this.next(); // before drawing, so that Python works while the browser does
    this.answered(topic, reply.error ? reply : revive(reply));
  }
}

/** NaN and the infinities arrive as their names. */
function revive(value) {
  if (typeof value === "string") return Number(value);
  if (Array.isArray(value)) return value.map(revive);
  if (value === null || typeof value !== "object") return value;
  return Object.fromEntries(Object.entries(value).map(([key, item]) => [key, revive(item)]));
}
