// The page keeps nothing of its own. It draws what the stream tells it, and a new stream begins with a
// `reset` that holds everything so far: that is why a reload loses nothing.

const $ = (id) => document.getElementById(id);
const { session } = await (await fetch("me")).json();
const base = `sessions/${encodeURIComponent(session)}`;

function element(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

const describe = (call) => `${call.name}(${JSON.stringify(call.arguments ?? {})})`;

function bubbles({ role, text = "", partial, status = "ok", tool_calls = [] }) {
  if (role === "tool") return [element("div", "tool", `${status}: ${text}`)];
  const said = text ? [element("div", partial ? `${role} partial` : role, text)] : [];
  return [...said, ...tool_calls.map((call) => element("div", "tool", describe(call)))];
}

function card({ id, call, reason }) {
  const box = element("div", "approval", `Allow ${describe(call)}? ${reason}\n`);
  box.dataset.id = id;
  for (const [label, approve] of [["Approve", true], ["Deny", false]]) {
    const button = box.appendChild(element("button", approve ? "primary" : "", label));
    button.onclick = () => post("approvals", { id, approve });
  }
  return box;
}

let state = "IDLE";

function showState(next = state) {
  $("state").textContent = state = next;
  $("stop").disabled = state === "IDLE" && !$("queued").hasChildNodes();
}

const on = {
  reset(update) {
    $("messages").replaceChildren(...update.messages.flatMap(bubbles));
    $("results").replaceChildren(...update.results.flatMap(bubbles));
    $("approvals").replaceChildren(...update.approvals.map(card));
    $("streaming").textContent = update.text;
    on.queue(update);
    showState(update.state);
  },
  text: ({ text }) => $("streaming").append(text),
  retraction({ text }) {
    const shown = $("streaming").textContent;
    if (shown) $("streaming").textContent = shown.slice(0, -text.length);
    else connect(); // It cuts a reply that is already a message, so start from a new reset.
  },
  message({ message }) {
    $("messages").append(...bubbles(message));
    $("streaming").replaceChildren();
    $("results").replaceChildren();
  },
  tool_result: ({ result }) => $("results").append(...bubbles(result)),
  approval: ({ approval }) => $("approvals").append(card(approval)),
  approval_settled: ({ id }) => [...$("approvals").children].find((box) => box.dataset.id === id)?.remove(),
  queue({ queued }) {
    $("queued").replaceChildren(...queued.flatMap(bubbles));
    showState();
  },
  transition: ({ target }) => showState(target),
  turn_ended({ outcome, error }) {
    if (outcome !== "done" && outcome !== "interrupted") $("notice").textContent = `${outcome}: ${error}`;
  },
};

let stream;

function connect() {
  stream?.close();
  stream = new EventSource(`${base}/updates`);
  stream.onopen = () => showState();
  stream.onmessage = ({ data }) => {
    const update = JSON.parse(data);
    const main = document.querySelector("main");
    const atEnd = main.scrollHeight - main.scrollTop - main.clientHeight < 40;
    on[update.kind]?.(update);
    if (atEnd) main.scrollTop = main.scrollHeight;
  };
  // The browser retries a lost connection by itself, from the last event's id, but not an error status.
  stream.onerror = () => {
    $("state").textContent = "reconnecting";
    if (stream.readyState === EventSource.CLOSED) setTimeout(connect, 2000);
  };
}

async function post(route, body) {
  $("notice").textContent = "";
  try {
    const headers = { "Content-Type": "application/json" };
    const response = await fetch(`${base}/${route}`, { method: "POST", headers, body: JSON.stringify(body) });
    if (!response.ok) throw new Error((await response.json()).error);
    return true;
  } catch (error) {
    $("notice").textContent = `Not sent: ${error.message}`;
    return false;
  }
}

// A message keeps its id until it is accepted, so sending it again after a lost reply is safe.
let draft = null;

document.querySelector("form").onsubmit = async (event) => {
  event.preventDefault();
  const text = $("text").value;
  const message = draft?.text === text ? draft : { text, id: crypto.randomUUID() };
  $("text").value = "";
  draft = (await post("messages", message)) ? null : message;
  if (draft) $("text").value ||= text;
};
$("stop").onclick = () => post("interrupt", { reason: "the user pressed Stop" });
$("send").disabled = false;
connect();
