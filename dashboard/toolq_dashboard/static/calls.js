// The list of calls, with the filters of `toolq calls`.

import { h, show } from "./dom.js";
import { keepCurrent, query } from "./live.js";
import { callPath, href } from "./urls.js";
import { agentCell, alert, callCell, clock, duration, empty, footer, link, stateBadges, table } from "./widgets.js";

const place = document.querySelector("#calls .fleet-content");

function row(call) {
  return h(
    "tr",
    { "data-key": `${call.id} ${call.created}` },
    callCell(call),
    agentCell(call),
    h("td", stateBadges(call)),
    h("td", call.code !== call.state && call.code),
    h("td.text-nowrap", clock(call.created)),
    h("td.text-nowrap", call.started && call.finished && duration(call.finished - call.started)),
  );
}

function render({ items, next, warnings }) {
  const { before, ...filters } = query();
  const pages = [
    before && link("calls", filters, "Newest"),
    next && link("calls", { ...filters, before: next }, "Older"),
  ];
  const list = table(["Call", "Agent", "State", "Code", "Made", "Ran for"], h("tbody", items.map(row)));
  show(place, items.length ? list : empty("No call matches."), pages.some(Boolean) && footer(pages));
  return warnings.map((warning) => alert("warning", warning));
}

document.getElementById("lookup").addEventListener("submit", (event) => {
  event.preventDefault();
  location.assign(href(callPath(document.getElementById("call-id").value.trim())));
});

keepCurrent("data/calls", render, () => show(place));
