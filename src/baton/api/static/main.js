// Polls the server, hands what it says to each panel, and shows the state of the connection.

import { Chat } from "./chat.js";
import { Controls } from "./controls.js";
import { byId, note, write } from "./dom.js";
import { Health } from "./health.js";
import { Poll } from "./polling.js";
import { Requests } from "./requests.js";
import { explain, get, hasKey, setKey } from "./server.js";
import { Timeline } from "./timeline.js";
import { Workers } from "./workers.js";

const POLL_MS = 1000;
const STATES = { live: "Live", locked: "Key needed", disconnected: "Disconnected" };

const poll = new Poll(refresh, POLL_MS);
const controls = new Controls(poll.now);
const health = new Health();
const workers = new Workers(controls);
const timeline = new Timeline(poll.now);
const requests = new Requests(poll.now);
const chat = new Chat(controls, timeline);

async function refresh() {
  let replies;
  try {
    replies = await Promise.all([get("cluster/overview"), get("cluster"), requests.fetch()]);
  } catch (error) {
    return enter(error.status === 401 ? "locked" : "disconnected", error);
  }
  const [overview, cluster, latest] = replies;
  enter("live");
  write(byId("model"), overview.model);
  document.title = `Baton: ${overview.model}`;
  controls.update(overview, cluster.workers);
  health.update(overview);
  workers.update(overview, cluster.workers);
  requests.update(latest, overview.targets, timeline.id);
  chat.update(overview);
  await timeline.refresh();
}

function enter(state, error) {
  const former = document.body.dataset.state;
  document.body.dataset.state = state;
  write(byId("connection"), STATES[state]);
  const outage = state === "disconnected" && `Disconnected: ${explain(error)}. Trying again.`;
  note(byId("outage"), outage || "");
  if (state === "disconnected") return; // what was last known stays, dimmed
  const locked = state === "locked";
  byId("unlock").hidden = !locked;
  document.querySelector("main").hidden = locked;
  write(byId("key-error"), locked && hasKey() ? "The server did not accept this key." : "");
  if (locked && former !== state) byId("key").focus();
}

byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  setKey(byId("key").value.trim());
  byId("key").value = "";
  poll.now();
});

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
