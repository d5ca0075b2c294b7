// Keeps a page current. What the operator has searched for or paged to is in the address, so it outlasts Back.

import { ask } from "./actions.js";
import { h, show } from "./dom.js";
import { read } from "./urls.js";
import { alert, withLinks } from "./widgets.js";

const REFRESH_MS = 2000;
const TYPING_MS = 200;
// A page whose answer is slow to make asks less often, so that it takes at most this part of Flower's time.
const BUSY_SHARE = 0.2;
const LONGEST_PAUSE_MS = 30_000;

const page = document.getElementById("fleet");

/** The id or the name in the page's path. */
export const subject = page.dataset.subject;

export const query = () => Object.fromEntries(new URLSearchParams(location.search));

function changeQuery(change) {
  const kept = new URLSearchParams(Object.entries({ ...query(), ...change }).filter(([, value]) => value));
  history.replaceState(null, "", `${location.pathname}${kept.size ? "?" : ""}${kept}`);
}

function fillFields() {
  for (const field of page.querySelectorAll("[name]")) {
    if (field.type === "checkbox") field.checked = field.name in query();
    else field.value = query()[field.name] ?? "";
  }
}

/**
 * Asks `path` for the page's content again and again, and gives it to `render`, which returns the page's alerts.
 * If Flower refuses the request, as for an unknown id, `clear` removes what was shown before.
 */
export function keepCurrent(path, render, clear = () => {}) {
  let updatedAt, timer;
  let requests = 0;

  async function refresh() {
    clearTimeout(timer);
    const [request, began] = [++requests, performance.now()];
    const { content, message, isRefusal } = await read(path, query());
    if (request !== requests) return;
    const pause = content ? Math.min(LONGEST_PAUSE_MS, (performance.now() - began) / BUSY_SHARE) : 0;
    timer = setTimeout(() => document.hidden || refresh(), Math.max(REFRESH_MS, pause));
    const isFirst = !updatedAt;
    if (content || isRefusal) updatedAt = new Date().toLocaleTimeString();
    if (isRefusal) clear();
    const isStale = !content && !isRefusal;
    const since = isStale && updatedAt && ` What follows is from ${updatedAt}.`;
    show(document.getElementById("alerts"), content ? render(content) : alert("danger", withLinks(message), since));
    const dot = h(`span.status-dot.status-dot-${isStale ? "error" : "live"}`);
    const state = updatedAt ? `${isStale ? "Not updated since" : "Updated"} ${updatedAt}` : "Not connected";
    show(document.getElementById("freshness"), dot, state);
    page.classList.toggle("fleet-stale", isStale);
    if (isFirst) document.getElementById(location.hash.slice(1))?.scrollIntoView();
  }

  page.addEventListener("click", ({ target }) => {
    const { offer, view } = target.closest("button")?.dataset ?? {};
    if (offer) void ask(JSON.parse(offer), refresh);
    if (view) {
      changeQuery(JSON.parse(view));
      void refresh();
    }
  });

  page.addEventListener("input", ({ target: field }) => {
    if (!field.name) return;
    const value = field.type === "checkbox" && !field.checked ? "" : field.value;
    changeQuery({ [field.name]: value, [`${field.name}Start`]: "", before: "" });
    requests++; // discard any response in flight, which is for the previous search
    clearTimeout(timer);
    timer = setTimeout(refresh, TYPING_MS);
  });

  document.addEventListener("visibilitychange", () => document.hidden || refresh());
  window.addEventListener("pageshow", fillFields);
  fillFields();
  void refresh();
}
