// Polls the server, hands what it says to each panel, and shows the state of the connection.

import { Chat } from "./chat.js";
import { Connection } from "./connection.js";
import { Controls } from "./controls.js";
import { byId } from "./dom.js";
import { ErrorLine } from "./errors.js";
import { Health } from "./health.js";
import { Poll } from "./polling.js";
import { Requests } from "./requests.js";
import { getKey, survey } from "./server.js";
import { Timeline } from "./timeline.js";
import { Workers } from "./workers.js";

const POLL_MS = 1000;
const OVERDUE_MS = 3000;

const poll = new Poll(refresh, POLL_MS);
const connection = new Connection(poll.now);
const controls = new Controls(poll.now);
const controlErrors = new ErrorLine(byId("control-error"));
const chatErrors = new ErrorLine(byId("chat-error"));
const health = new Health();
const workers = new Workers(controls, controlErrors);
const timeline = new Timeline(poll.now);
const requests = new Requests(poll.now);
const chat = new Chat(controls, timeline, chatErrors);

async function refresh() {
  const [asked, key] = [performance.now(), getKey()];
  const overdue = setTimeout(() => connection.state === "disconnected" || connection.silent(), OVERDUE_MS);
  let replies;
  try {
    replies = await Promise.all([survey(), requests.fetch()]);
  } catch (error) {
    if (key !== getKey()) return; // the failure says nothing of a key that was entered meanwhile
    connection.failed(error);
    return updateErrors(asked, []);
  } finally {
    clearTimeout(overdue);
  }
  const [{ overview, workers: listed }, latest] = replies;
  connection.answered(overview);
  updateErrors(asked, listed);
  controls.update(overview, listed);
  health.update(overview);
  workers.update(overview, listed);
  requests.update(latest, overview, timeline.id);
  chat.update(overview);
  await timeline.refresh(overview);
}

function updateErrors(asked, listed) {
  const situation = JSON.stringify([connection.state, listed.map(({ id, role, state }) => [id, role, state])]);
  for (const line of [controlErrors, chatErrors]) line.update({ asked, situation, isLive: connection.state === "live" });
}

// A double click or a held key presses a button once. By the second press, another worker's button
// or a dialog's may be in the same place.
function ignoreRepeat(event) {
  const isRepeat = event.detail > 1 || (event.repeat && event.key === "Enter");
  if (!isRepeat || !event.target.closest("button")) return;
  event.preventDefault();
  event.stopPropagation();
}

for (const kind of ["click", "keydown"]) document.addEventListener(kind, ignoreRepeat, { capture: true });

document.querySelector(".skip").addEventListener("click", (event) => {
  event.preventDefault(); // the address names the request that is open
  byId("prompt").focus();
});

function applyTheme() {
  document.documentElement.style.colorScheme = byId("theme").value;
  health.repaint();
}

byId("theme").value = localStorage.getItem("baton-theme") ?? "light dark";
byId("theme").addEventListener("change", () => {
  localStorage.setItem("baton-theme", byId("theme").value);
  applyTheme();
});
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", applyTheme);
applyTheme();
poll.now();
