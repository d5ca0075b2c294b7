// The view of agents: how busy each is, how its calls end, and its limits.

import { pauseButton } from "./actions.js";
import { h, show } from "./dom.js";
import { keepCurrent } from "./live.js";
import { badge, buttonsCell, count, duration, empty, footer, link, name, pager, table } from "./widgets.js";

const HEADINGS = ["Agent", "Calls a minute", "Failed", "Tool errors", "Waiting", "Running", "Limits", ""];

function describeLimits({ rate, maxPending, weight }) {
  const parts = [
    rate && `${count(rate.count)} calls in ${duration(rate.spanMs)}`,
    maxPending && `${count(maxPending)} open`,
    weight && weight !== 1 && `weight ${weight}`,
  ];
  return parts.filter(Boolean).join(", ");
}

function limitsOf({ limits, userLimits }) {
  const ofUsers = userLimits && describeLimits(userLimits);
  return [describeLimits(limits), ofUsers && `each user: ${ofUsers}`].filter(Boolean).join("; ") || "none";
}

function row(agent) {
  const calls = (filters, content) => link("calls", { agent: agent.name || "-", ...filters }, content);
  const badges = [
    agent.isPaused && badge("paused", "warning"),
    agent.isPausedWithDefault && badge("paused with default", "warning"),
    agent.fallsUnderDefault && badge("under default", "secondary"),
    !agent.isAdmitted && badge("not in the config", "danger"),
  ];
  const canPause = agent.isPaused || (agent.name !== "" && agent.isAdmitted);
  return h(
    "tr",
    { "data-key": `agent ${agent.name}` },
    h("td", h("span.fleet-badges", calls({}, name(agent.name || "no name")), badges)),
    h("td", count(agent.ended)),
    h("td", count(agent.failed)),
    h("td", agent.toolErrors ? calls({ "tool-errors": "on" }, count(agent.toolErrors)) : "0"),
    h("td", count(agent.open - agent.running)),
    h("td", count(agent.running)),
    h("td.fleet-agent", limitsOf(agent)),
    buttonsCell(h("div.fleet-buttons", canPause && pauseButton("agent", agent.name, agent.isPaused))),
  );
}

function render(agents) {
  const source = agents.isExact ? "" : ", estimated from a sample";
  const list = [table(HEADINGS, h("tbody", agents.items.map(row))), pager("agents", agents)];
  const nothing = empty(agents.all ? "No agent matches." : "The config names no agent, and none is making calls.");
  show(
    document.querySelector("#agents .fleet-content"),
    agents.total ? [list, footer(`Calls and errors are those of the last minute${source}.`)] : nothing,
  );
}

keepCurrent("data/agents", render);
