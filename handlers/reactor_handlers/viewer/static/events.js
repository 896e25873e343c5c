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
  show(session, listed, step, pattern) {
    Object.assign(this, { session, listed, step, pattern });
    const { box } = this;
    box.style.setProperty("--digits", `${String(session.steps.length).length + 1}ch`);
    $("rows").style.height = `${listed.length * ROW}px`;
    const top = firstIndex(listed, (each) => each >= step) * ROW;
    const far = top < box.scrollTop - ROW || top > box.scrollTop + box.clientHeight + ROW;
    if (far) box.scrollTop = top - Math.floor(box.clientHeight / 2 / ROW) * ROW;
    else box.scrollTop = clamp(box.scrollTop, top + 3 * ROW - box.clientHeight, top - 2 * ROW);
    this.draw();
  }

  draw() {
    if (!this.session) return;
    const first = Math.max(0, Math.floor(this.box.scrollTop / ROW) - 5);
    const inSight = this.listed.slice(first, first + Math.ceil(this.box.clientHeight / ROW) + 10);
    const none = element("p", "empty", this.pattern ? "Nothing matches." : "This session has no events.");
    $("rows").replaceChildren(...(inSight.length ? inSight.map((step, n) => this.row(step, first + n)) : [none]));
    this.box.setAttribute("aria-activedescendant", `step-${this.step}`);
  }

  row(index, position) {
    const step = this.session.steps[index];
    const row = element(
      "div",
      `row ${step.tone} ${index > this.step ? "later" : ""}`,
      element("span", "number muted", String(index + 1)),
      element("span", "dot"),
      element("span", "name", marked(step.event.slice(0, 200), this.pattern)),
      element("span", "summary muted", marked(step.summary, this.pattern)),
      this.session.timed && element("span", "muted", duration(step.time)),
    );
    Object.assign(row, { id: `step-${index}`, role: "option", ariaSelected: String(index === this.step) });
    Object.assign(row.style, { top: `${position * ROW}px`, height: `${ROW}px` });
    row.onclick = () => this.onPick(index);
    return row;
  }
}
