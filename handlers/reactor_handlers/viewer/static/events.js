// The list of events. Only the rows in sight exist.

const ROW = 28;

class EventList {
  constructor(onPick) {
    this.box = $("events");
    this.onPick = onPick;
    this.box.onscroll = () => this.draw();
    new ResizeObserver(() => this.draw()).observe(this.box);
  }

  /** `listed` holds the indexes of the steps to list, in order. */
  open(session, listed, pattern) {
    Object.assign(this, { session, listed, pattern });
    this.rows = new Children($("rows"), (position) => this.row(position));
    this.box.style.setProperty("--digits", `${String(session.steps.length).length + 1}ch`);
    $("rows").style.height = `${listed.length * ROW}px`;
    $("no-events").textContent = listed.length ? "" : pattern ? "Nothing matches." : "This session has no events.";
  }

  show(step) {
    const { box } = this;
    this.step = step;
    const top = firstIndex(this.listed, (each) => each >= step) * ROW;
    const far = top < box.scrollTop - ROW || top > box.scrollTop + box.clientHeight + ROW;
    if (far) box.scrollTop = top - Math.floor(box.clientHeight / 2 / ROW) * ROW;
    else box.scrollTop = clamp(box.scrollTop, top + 3 * ROW - box.clientHeight, top - 2 * ROW);
    box.setAttribute("aria-activedescendant", `step-${step}`);
    this.draw();
  }

  draw() {
    const { box, listed, step } = this;
    const first = Math.max(0, Math.floor(box.scrollTop / ROW) - 5);
    const length = Math.min(Math.ceil(box.clientHeight / ROW) + 10, listed.length - first);
    for (const [position, row] of this.rows.show(Array.from({ length }, (_, n) => first + n))) {
      row.ariaSelected = String(listed[position] === step);
      row.classList.toggle("later", listed[position] > step);
    }
  }

  row(position) {
    const index = this.listed[position];
    const step = this.session.steps[index];
    const row = element(
      "div",
      `row ${step.tone}`,
      element("span", "number muted", String(index + 1)),
      element("span", "dot"),
      element("span", "name", marked(step.event.slice(0, 200), this.pattern)),
      element("span", "summary muted", marked(step.summary, this.pattern)),
      this.session.timed && element("span", "muted", duration(step.time)),
    );
    Object.assign(row.style, { top: `${position * ROW}px`, height: `${ROW}px` });
    return Object.assign(row, { id: `step-${index}`, role: "option", onclick: () => this.onPick(index) });
  }
}
