// The pieces that several pages share.

import { h } from "./dom.js";
import { callPath, href } from "./urls.js";

const UUID = /([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})/;
const CALL_TONES = {
  completed: "success",
  failed: "danger",
  interrupted: "danger",
  held: "warning",
  running: "primary",
  waiting: "info",
};

export const isScript = (call) => call.tool === "mcp__scripts__run";

export const count = (number) => Math.round(number).toLocaleString();

export function duration(ms) {
  if (ms < 1000) return `${Number(ms.toPrecision(ms < 10 ? 2 : 3))} ms`;
  if (ms < 10_000) return `${(ms / 1000).toFixed(1)} s`;
  if (ms < 120_000) return `${Math.round(ms / 1000)} s`;
  if (ms < 7_200_000) return `${Math.round(ms / 60_000)} min`;
  return ms < 172_800_000 ? `${Math.round(ms / 3_600_000)} h` : `${Math.round(ms / 86_400_000)} days`;
}

export const clock = (ms) => new Date(ms).toLocaleString();

// In these two, `now` is Redis's clock in seconds, since the browser's may be wrong.
export function ago(ms, now) {
  const age = now * 1000 - ms;
  return h("span.text-nowrap", { title: clock(ms) }, age < 10_000 ? "just now" : `${duration(age)} ago`);
}

export function until(ms, now) {
  const left = ms - now * 1000;
  return h("span.text-nowrap", { title: clock(ms) }, left < 1000 ? "now" : `in ${duration(left)}`);
}

export const alert = (tone, ...content) => h(`div.alert.alert-${tone}`, content);
export const badge = (text, tone) => h(`span.badge.text-bg-${tone}`, text);
export const note = (...content) => h("p.fleet-note", content);
export const empty = (...content) => h("p.fleet-empty", content);
export const footer = (...content) => h("p.fleet-footer", content);
export const command = (words) => h("code", `toolq ${words}`);
export const link = (path, query, ...content) => h("a", { href: href(path, query) }, content);
export const callLink = (id) => link(callPath(id), {}, h("code.fleet-id", id));

/** Makes a link of each call's id in a text. */
export const withLinks = (text) => text.split(UUID).map((part, index) => (index % 2 ? callLink(part) : part));

/** A name that breaks between its words, if it has to break. */
export function name(text) {
  const words = text.split(/(?<=[_./])(?=[^_./])/);
  return h(
    "span.fleet-name",
    words.flatMap((word, index) => [index > 0 && h("wbr"), word]),
  );
}

export function panel(title, content, ...beside) {
  return h("section.fleet-panel", { "data-key": title }, h("header", h("h2", title), beside), content);
}

/** On a narrow screen each row becomes a card, in which a cell is labelled with its column's heading. */
export function table(headings, bodies) {
  const head = h(
    "thead",
    h(
      "tr",
      headings.map((heading) => h("th", heading)),
    ),
  );
  const whole = h("table.table.broker-table.fleet-table.align-middle.mb-0", head, bodies);
  for (const cell of whole.querySelectorAll(":scope > tbody > tr > td")) {
    if (cell.cellIndex > 0 && headings[cell.cellIndex]) cell.dataset.label = headings[cell.cellIndex];
  }
  return h("div.table-responsive", whole);
}

/** A button that changes the page's address, and so what it asks for. */
export function viewButton(label, change) {
  return h("button.fleet-link", { type: "button", "data-view": JSON.stringify(change) }, label);
}

/** If the list was cut short, returns a footer that says where to see all of it. */
export function rest({ items, total }, ...place) {
  return total > items.length && footer(h("span", `${count(items.length)} of ${count(total)}. See `, place));
}

export function pager(list, { items, total, start, size }) {
  const to = (label, place) => viewButton(label, { [`${list}Start`]: place });
  return (
    total > size &&
    footer(
      h("span", `${count(start + 1)} to ${count(start + items.length)} of ${count(total)}`),
      start > 0 && to("Previous", start - size),
      start + size < total && to("Next", start + size),
    )
  );
}

export function payload({ text, isCut }, call) {
  return [h("pre.detail-code", text), isCut && note("Cut short. See ", command(`show ${call.id}`), ".")];
}

/** `setting` is `arguments` or `results`. */
export function notShown(setting, call) {
  const isGone = setting === "arguments" && call.state === "completed"; // Redis drops them then
  const elsewhere = isGone ? [] : [" See ", command(`show ${call.id}`), "."];
  return note("Not shown without ", h("code", `flower.${setting}`), " in the config.", ...elsewhere);
}

/** A completed call whose tool has reported its own failure never looks like a success. */
export function stateBadges(call) {
  return h(
    "span.fleet-badges",
    call.isError
      ? badge("tool error", "danger")
      : badge(call.state.replace("_", " "), CALL_TONES[call.state] ?? "secondary"),
    call.hasLateResult && badge("late result", "warning"),
    call.retriedAs && link(callPath(call.retriedAs), {}, badge("retried", "secondary")),
    call.dismissedBy && badge("dismissed", "secondary"),
  );
}

export const callCell = (call) => h("td.fleet-call", h("div", name(call.tool)), callLink(call.id));
export const agentCell = (call) =>
  h("td.fleet-agent", call.agent ?? h("span.text-body-secondary", "no name"), call.user && note(`for ${call.user}`));
export const buttonsCell = (...content) => h("td.fleet-actions", content);

/** A list of names and their values. Those with no value are left out. */
export function facts(values) {
  const given = Object.entries(values).filter(([, value]) => value || value === 0);
  return h(
    "dl.fleet-facts",
    given.map(([title, value]) => [h("dt", title), h("dd", value)]),
  );
}
