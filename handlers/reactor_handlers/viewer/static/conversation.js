// The conversation as it stood after one step. Only its end is drawn, until the reader asks for more.

const PAGE_OF_MESSAGES = 30;
const ROLES = {
  system: ["wait", "Instructions"],
  user: ["user", "User"],
  assistant: ["model", "Assistant"],
  tool: ["result tool", "Result"],
};

function showConversation(session, step, pattern, onPick) {
  const box = $("conversation");
  const said = session.messages.filter((message) => message.step <= step && !(message.until <= step));
  const draw = (message) => drawMessage(message, message.step === step, pattern, onPick);
  const added = said.length - firstIndex(said, (message) => message.step >= step);
  let from = said.length;

  const earlier = link("", () => {
    const below = box.scrollHeight - box.scrollTop;
    drawMore(PAGE_OF_MESSAGES * 4);
    box.scrollTop = box.scrollHeight - below;
  });
  function drawMore(number) {
    const to = from;
    from = Math.max(0, to - number);
    earlier.after(...said.slice(from, to).map(draw));
    earlier.textContent = `Show earlier messages (${digits(from)})`;
    earlier.hidden = from === 0;
  }

  box.replaceChildren(earlier);
  drawMore(Math.max(PAGE_OF_MESSAGES, pattern ? added : 0));
  const why = session.messages.length ? "Nothing has been said yet." : "This log holds no messages.";
  if (!said.length) box.append(element("p", "empty", why));
  $("message-count").textContent = count(said.length, "message");
  const found = box.querySelector(".new mark");
  box.scrollTop = found ? found.offsetTop - box.clientHeight / 2 : box.scrollHeight;
}

function drawMessage(message, isNew, pattern, onPick) {
  const [look, role] = ROLES[message.role];
  const notes = [message.source, message.status, message.partial && "cut short", message.images && count(message.images, "image")];
  return element(
    "article",
    `message ${look} ${message.tone ?? ""} ${isNew ? "new" : ""}`,
    element(
      "div",
      "byline",
      element("b", "", marked(message.name || (message.source ? "Notice" : role), pattern)),
      notes.filter(Boolean).map((note) => element("span", "pill", note)),
      message.call_id && element("span", "muted code", marked(message.call_id, pattern)),
      message.step >= 0 && link(`#${message.step + 1}`, () => onPick(message.step)),
    ),
    message.text && element("div", "text", folded(message.text, pattern)),
    (message.calls ?? []).map((call) =>
      element(
        "div",
        "call code text",
        element("b", "", marked(call.name, pattern)),
        " ",
        folded(call.arguments, pattern),
        " ",
        element("span", "muted", marked(call.id, pattern)),
      ),
    ),
  );
}
