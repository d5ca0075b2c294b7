// The Fleet tab.

import { pauseButton } from "./actions.js";
import { skillsPanel, toolsPanel } from "./catalog.js";
import { h, show } from "./dom.js";
import { keepCurrent } from "./live.js";
import { heldPanel, interruptedPanel, pinsPanel } from "./pending.js";
import { serversPanel } from "./servers.js";
import { alert, command, count, link, rest, withLinks } from "./widgets.js";

const PANELS = {
  servers: serversPanel,
  held: heldPanel,
  interrupted: interruptedPanel,
  pins: pinsPanel,
  tools: toolsPanel,
  skills: skillsPanel,
};

const opened = new Map();
let latest;

function render(overview) {
  latest = overview;
  show(document.getElementById("summary"), cards(overview));
  for (const [name, panel] of Object.entries(PANELS)) {
    show(document.querySelector(`#${name} .fleet-content`), panel(overview, opened));
  }
  return alerts(overview);
}

function alerts({ summary, pausedAgents, refusedConfigs, warnings }) {
  const noRegistry = "No registry is running, so changes to tools, skills and policy aren't published. Start ";
  return [
    refusedConfigs.map((text) => alert("danger", text)),
    !summary.hasRegistry && alert("warning", noRegistry, command("registry CONFIG"), "."),
    warnings.map((text) => alert("warning", withLinks(text))),
    pausedAgents.items.map((name) =>
      h("div.alert.alert-warning.fleet-paused", `The agent ${name} is paused.`, pauseButton("agent", name, true)),
    ),
    rest(pausedAgents, link("agents", {}, "Agents")),
  ];
}

function cards({ summary, held, interrupted, pins }) {
  const card = (tone, label, value, detail) =>
    h(
      `article.metric-card.metric-card-${tone}`,
      h("p.metric-label", label),
      h("p.metric-value", value),
      h("p.fleet-note", detail),
    );
  const below = (name, text) => h("a", { href: `#${name}` }, text);
  const waiting = held.total + interrupted.total + pins.total;
  return [
    card(summary.up < summary.servers ? "danger" : "success", "Servers up", `${summary.up} of ${summary.servers}`, [
      `Workers: ${summary.workers} · `,
      below("tools", `generation ${summary.generation}`),
    ]),
    card("active", "Backlog", count(summary.queued), [
      `${count(summary.running)} running`,
      summary.waiting > 0 && [
        " · ",
        link("calls", { state: "waiting" }, `${count(summary.waiting)} waiting for steps`),
      ],
    ]),
    card("active", "Calls ended", count(summary.calls), [
      `${count(summary.errors)} failed or interrupted · `,
      link("calls", { "tool-errors": "on" }, `${count(summary.toolErrors)} with a tool error`),
    ]),
    card(waiting ? "danger" : "success", "Waiting for you", count(waiting), [
      below("held", `${count(held.total)} held`),
      " · ",
      below("interrupted", `${count(interrupted.total)} interrupted`),
      " · ",
      below("pins", `${count(pins.total)} pinned`),
    ]),
  ];
}

document.getElementById("servers").addEventListener("click", ({ target }) => {
  const toggle = target.closest("[data-server]");
  if (!toggle) return;
  opened.set(toggle.dataset.server, toggle.getAttribute("aria-expanded") !== "true");
  render(latest);
});

keepCurrent("overview", render);
