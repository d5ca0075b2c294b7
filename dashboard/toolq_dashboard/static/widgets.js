// The pieces that several panels share.

import { h } from "./dom.js";

export const count = (number) => number.toLocaleString();

export function duration(ms) {
  if (ms < 1000) return `${Number(ms.toPrecision(ms < 10 ? 2 : 3))} ms`;
  if (ms < 10_000) return `${(ms / 1000).toFixed(1)} s`;
  if (ms < 120_000) return `${Math.round(ms / 1000)} s`;
  return ms < 7_200_000 ? `${Math.round(ms / 60_000)} min` : `${Math.round(ms / 3_600_000)} h`;
}

export function ago(time, now) {
  const text = now - time < 10 ? "just now" : `${duration((now - time) * 1000)} ago`;
  return h("span.text-nowrap", { title: new Date(time * 1000).toLocaleString() }, text);
}

export const badge = (text, tone) => h(`span.badge.text-bg-${tone}`, text);
export const note = (...content) => h("p.fleet-note", content);
export const empty = (...content) => h("p.fleet-empty", content);

export function table(headings, bodies) {
  const head = h(
    "thead",
    h(
      "tr",
      headings.map((heading) => h("th", heading)),
    ),
  );
  return h("div.table-responsive", h("table.table.broker-table.align-middle.mb-0", head, bodies));
}

/** A button that changes what the page asks for or shows. */
export function viewButton(label, change, attributes = {}) {
  return h("button.fleet-link", { type: "button", "data-view": JSON.stringify(change), ...attributes }, label);
}

/** If the list was cut short, returns a footer that names the command which shows all of it. */
export function rest({ items, total }, command) {
  return (
    total > items.length && h("p.fleet-footer", `${count(items.length)} of ${count(total)}. See `, h("code", command))
  );
}

export function pager(name, { items, total, start, size }) {
  const to = (label, place) => viewButton(label, { [`${name}Start`]: place });
  return (
    total > size &&
    h(
      "p.fleet-footer.d-flex.gap-3",
      h("span", `${count(start + 1)} to ${count(start + items.length)} of ${count(total)}`),
      start > 0 && to("Previous", start - size),
      start + size < total && to("Next", start + size),
    )
  );
}

export const callCell = (call) => h("td", h("div.fleet-name", call.tool), h("code.fleet-id", call.id));
export const agentCell = (call) =>
  h("td", call.agent ?? h("span.text-body-secondary", "no name"), call.user && note(`for ${call.user}`));
