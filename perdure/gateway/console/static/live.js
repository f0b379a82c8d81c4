// Keeping a page current. Its own URL, asked for as server-sent events, gives the whole page and
// then each change to it. A new connection starts from the whole, so nothing is doubled or missed.

import { morph } from "./morph.js";
import { holdingStill } from "./pointer.js";
import { localise } from "./times.js";
import { accept, leave, onDoubt } from "./viewer.js";

const RETRY_MS = 1000;
const LONGEST_SILENCE_MS = 20_000;
// A browser opens six connections to a host at most. So a tab in the background holds none, and
// only looks in now and then, for the count in its title.
const BACKGROUND_MS = 15_000;

let source, timer;

export function connect() {
  disconnect();
  let lines = [];
  source = new EventSource(location.href);
  source.addEventListener("message", ({ data }) => {
    const { start, removed, added } = JSON.parse(data);
    if (removed || added.length) {
      lines = lines.slice(0, start).concat(added, lines.slice(start + removed));
      const next = new DOMParser().parseFromString(lines.join("\n"), "text/html");
      if (!mayShow(next)) return disconnect();
      show(next);
    }
    report(null);
    if (document.hidden) reconnectIn(BACKGROUND_MS);
    else expectNews();
  });
  source.addEventListener("problem", ({ data }) => {
    const { status, detail } = JSON.parse(data);
    // A page that is concealed may be someone else's, who has been refused what it shows.
    if (status === 401 || document.documentElement.hidden) {
      disconnect();
      // Signing out goes to a page of its own, which must not lead the next person back here.
      return document.querySelector("#sign-out[aria-busy]") || leave();
    }
    report(detail);
    reconnectIn(status < 500 ? BACKGROUND_MS : RETRY_MS);
  });
  source.addEventListener("renew", connect);
  source.addEventListener("error", lose);
  expectNews();
}

function disconnect() {
  source?.close();
  clearTimeout(timer);
}

function reconnectIn(delay) {
  disconnect();
  timer = setTimeout(connect, delay);
}

function expectNews() {
  clearTimeout(timer);
  timer = setTimeout(lose, LONGEST_SILENCE_MS);
}

function lose() {
  report("Connection lost. What you see may be out of date. Reconnecting…");
  reconnectIn(RETRY_MS);
}

function report(trouble) {
  const notice = document.getElementById("connection");
  if (notice.textContent !== (trouble ?? "")) notice.textContent = trouble;
  document.documentElement.dataset.connection = trouble ? "lost" : "live";
}

function mayShow(next) {
  if (!document.getElementById("problem")) return accept(next);
  // The page that an error stood in for may need scripts of its own, which only loading it runs.
  location.reload();
  return false;
}

function show(next) {
  localise(next);
  document.title = next.title;
  holdingStill(() => {
    document.dispatchEvent(new Event("updating"));
    morph(document.body, next.body);
    document.dispatchEvent(new Event("updated"));
  });
}

/** Show the effect of an act at once, rather than at the server's next look. */
export function refresh() {
  if (source) connect();
}

document.addEventListener("visibilitychange", () => document.hidden || refresh());
addEventListener("offline", () => source && lose());
addEventListener("pagehide", disconnect);
document.addEventListener("done", ({ target }) => target.matches("#sign-out") && disconnect());
onDoubt(refresh);
